"""What the `math` source takes for the same value, and what it does not."""

import random
from decimal import Decimal

import numpy as np
import pytest

from rlhf.config.schema.rewards import ExactSource, MathSource
from rlhf.errors import UserError
from tests.rewards.helpers import completion, group, rewards, totals
from tests.support import small_runs

# A reference, answers that are right for it, and answers that are wrong.
BOXED = [
    ("3e-9", [r"3 \times 10^{-9}", r"3.0\cdot10^{-9}\,\mathrm{m\,s^{-1}}", "0.000000003"], ["3e - 9", "3e-10", "0"]),
    ("4.5E+33", ["4.5 \u00d7 10\u00b3\u00b3", "45 x 10^32", "4.5*10**33", r"\frac{9}{2} \times 10^{33}"], ["4.5"]),
    (1e-05, ["10^{-5}", r"\frac{1}{10^5}", r"x = 1 \times 10^{-5}"], [r"\frac{1}{10^7}", r"x = 1.01 \times 10^{-5}"]),
    (r"3 \times 10^{-9}", ["3e-9", "x = 3e-9"], [r"x = 3.5 \times 10^{-9}", r"3\pi \times 10^{-9}"]),
    ("(2e-9, 1)", [r"(2 \times 10^{-9}, 1)"], [r"(2.5 \times 10^{-9}, 1)"]),
    ("2 e-1", ["2e-1"], ["0.2"]),
    ("9 (apples)", ["9", r"9 \text{ apples}", "9.0"], ["8", r"9 \text{ or more}", "9x"]),
    ("36 (sq. inches)", ["36", r"36 \text{ in}^2"], [r"36 \text{ square feet}"]),
    ("12 (t-shirts)", ["12", "12 t-shirts"], ["12t"]),
    ("5 (m)", ["5", "5 m", r"5\,\text{metres}"], [r"5 \text{ km}", "5 cm"]),
    (r"$6.6 \mathrm{mi} / \mathrm{hr}$", ["6.6", r"6.6 \text{ miles per hour}"], ["6.7"]),
    (r"$36\sqrt{7}cm^{3}$", [r"36\sqrt7"], ["36"]),
    (r"$30 \mathrm{mph}, 40 \mathrm{mph}$", ["40, 30"], ["40"]),
    (r"25^\circ C", ["25", "25\u00b0C", r"25^{\circ}\text{C}"], ["26"]),
    ("12 (since 3 * 4 = 12, in 2 steps)", ["12"], ["2"]),
    ("6th", ["6", r"6^{\text{th}}"], ["7th"]),
    ("$(t+1, 2t)$ for all real numbers $t$", ["(t+1, 2t)", r"(1+t, 2t) \text{ for any } t"], ["t", "(2t, t+1)"]),
    (r"$2k\pi$, where $k$ is an integer", [r"2\pi k", r"2k\pi, k \in \mathbb{Z}"], ["k", r"2\pi"]),
    ("$C$ is not invertible", [r"C \text{ is not invertible}"], ["C"]),
    (r"\frac{1}{30!}", [r"\frac{1}{30 \cdot 29!}"], [r"\frac{1}{31!}", "0", "0.0"]),
    ("2^{-100}", ["4^{-50}"], ["2^{-99}"]),
    ("1 + e^{-50}", ["e^{-50} + 1"], ["1 + e^{-51}", "1"]),
    (r"\frac{x}{30!}", [r"\frac{1}{30!} x"], [r"\frac{x}{31!}"]),
    (r"\begin{pmatrix} 2^{-80} \\ 1 \end{pmatrix}", [], [r"\begin{pmatrix} 2^{-81} \\ 1 \end{pmatrix}"]),
    (r"\sqrt{3 + 2\sqrt2}", [r"1 + \sqrt{2}", "2.414214"], ["2.41"]),
    ("0.1234567", ["0.123457"], ["0.1234568"]),
    ("BCA", [r"\text{BCA}", "B C A"], ["ABC", r"\text{ABC}", "A B C"]),
    ("listen", [r"\text{Listen}"], ["silent"]),
    ("AB, CD", ["CD, AB"], ["BA, CD"]),
    (r"\angle ABC", [], [r"\angle BCA"]),
    ("xy", ["yx"], ["x"]),
    ("Mrs. Hilt", [r"\text{Mrs. Hilt}"], [r"\text{Mr. Hilt}"]),
    ("The first rest stop", [r"\text{first rest stop}"], [r"\text{the second rest stop}"]),
    ("February 3rd", [r"\text{February 3}"], [r"\text{March 3rd}", "3"]),
    ("4:30", ["04:30", r"4{:}30 \text{ p.m.}"], ["2:15", r"\frac{2}{15}", "30", "4.30"]),
    ("2:15", [], ["4:30", "6:45"]),
    ("3:30 p.m.", ["3:30", "15:30", "3:30 PM"], [r"3:30 \text{ a.m.}"]),
    ("3 pm", ["3:00 p.m.", "3"], ["3 am"]),
    ("2:3", ["4:6", r"\frac{2}{3}", "2 : 3"], ["3:2", "2:30"]),
    ("1:2:3", ["2:4:6"], ["1:3:2", r"\frac{1}{6}"]),
    ("101_2", ["101_{2}", "101", r"101_{\text{two}}", "101\u2082", r"101 \text{ (base 2)}"], ["101_3", "110_2"]),
    ("101", ["101_{10}"], ["101_2", r"101 \text{ in base 2}"]),
    ("1A_{16}", [r"\text{1A}_{16}"], ["1A_{12}", "A1_{16}"]),
    ("(11_2, 3)", ["(11_{2}, 3)"], ["(11_3, 3)"]),
    (
        "3",
        [r"3 \text{ m}", r"3 \text{ third graders}", r"x = 3 \text{ cm}"],
        [r"3 \text{ million}", r"3 \text{ Billion dollars}", r"x = 3 \text{ thousand}", r"3 \text{ dozen}", "3k", "3t"],
    ),
    ("3", [], [r"3 \text{ tenths}", r"3 \text{ squared}", r"3\mathrm{i}", "3 xy", r"\text{not } 3", "3!", "3_5"]),
    ("2.5 million", ["2,500,000", r"2.5 \times 10^6", r"\$2.5 \text{ million}"], ["2.5", r"2.5 \text{ billion}"]),
    ("$6m$", ["6m"], ["6"]),
    (r"\frac{37}{4} m", ["9.25m"], [r"\frac{37}{4}"]),
    ("5", ["\uff15"], ["x = \u20135", "\u20145", "\uff0d5", r"\text{--}5"]),
    ("\u20135", ["-5", "x = \u22125"], ["5"]),
    ("13/4", ["3 1/4", "3\u00bc", r"3\tfrac14", "x = 3 1/4"], ["31/4", "3/4", "-3 1/4"]),
    ("-3 1/4", ["-3.25", r"-\frac{13}{4}"], ["-2.75"]),
    (r"\frac{1}{6}", [r"0.1\overline{6}"], [r"0.\overline{16}"]),
    (r"\frac{M}{m}", [r"M/m"], [r"\frac{m}{M}", "1"]),
    (r"y^{\prime}+r y=0", ["y' + ry = 0"], ["y + ry = 0", "0"]),
    (r"1, 2, 3, \ldots", [r"1,2,3,\ldots"], ["1, 2, 3"]),
    ("-1./3", [r"-\frac13"], [r"\frac13"]),
    ("np.arcsin(10/13)", [r"\arcsin\left(\frac{10}{13}\right)"], [r"\arccos(10/13)"]),
    ("2500,7500", ["7500, 2500"], ["2500"]),
    ("2e30", [r"\approx 2 \times 10^{30} M_\odot"], []),
    (r"$n^2$ for $n \geq 1$", ["n^2"], ["n", "1"]),
    ("$(k, 2k)$ with $k$ an integer", ["(k, 2k)"], ["k"]),
    ("$12$, attained at $x = 3$", ["12"], ["3", "x = 3"]),
    (r"$\frac{1}{2}$ (i.e. 50%)", ["0.5"], ["2"]),
    ("1", [], [r"1 \text{ if } n \text{ is odd}, 2 \text{ if } n \text{ is even}"]),
    ("Solving for x gives 5", ["5"], []),
    ("All primes $p$", [r"\text{All primes } p"], ["p"]),
    ("a t + v", ["v + at"], ["v"]),
    ("a n^2 + b n", ["bn + an^2"], []),
    ("2 k m", ["2km"], ["2"]),
    (r"15\mbox{ cm}^2", ["15", r"15 \text{ square centimetres}"], [r"15 \text{ cm}^3"]),
    ("60 km/h", ["60 kph", r"60 \text{ km per hour}"], ["60 mph", r"60 \text{ km/s}"]),
    ("50 (cents)", ["50\u00a2"], [r"\$50"]),
    (r"30^\circ", ["30 degrees"], [r"30 \text{ radians}"]),
    ("3 (million dollars)", ["3", "3,000,000"], ["3000"]),
    ("3", [], [r"3 \text{ bn}", r"3 \text{ Millionen}", r"3 \text{ quintillion}"]),
    ("2024-01-15", ["2024-1-15"], ["2024-15-01", "2008"]),
    ("3-5", ["3\u20135"], ["4-6", "-2"]),
    ("5 R 2", [r"5 \text{ remainder } 2"], ["2 R 5"]),
    ("2 hours 30 minutes", [r"2 \text{ h and } 30 \text{ min}"], ["30", "30 hours 2 minutes"]),
    ("0x1F", ["1F_{16}", "0x1f"], ["0x2F", "0"]),
    ("H2O", [r"\text{H2O}"], ["HO2"]),
    ("(1:30, 2:15)", ["(1:30,2:15)"], ["(1:30, 4:30)"]),
    (r"\log_2 8 = 3", [r"\log_{2}(8) = 3"], [r"\log_2 8 = 4", "1 = 1"]),
    ("2 < 3", ["3 > 2"], ["1 < 2"]),
    ("31/4", [], [r"3\,1/4"]),
    ("3", [r"3 \text{ K}"], [r"3\text{M}", r"3\,\mathrm{M}", r"3\text{K}", r"\$3 \text{ K}", r"3 \text{ Mio}"]),
    ("3000000", [r"\$3\text{M}", "3M", "3000k"], ["3k", "3m", r"3 M_\odot"]),
    (r"3 \text{ M}", [r"3\text{M}", "3"], ["3000000"]),
    ("0.5", [r"0.5 \text{ M}"], ["0.5M", "0.5\\text{\u2030}"]),
    ("5 (cm)", [], [r"5 \text{ in}", r"5\,\mu\text{m}"]),
    ("6.02e23", [r"6.02\text{E}23", r"6.02\mathrm{e}{+23}"], [r"6.02\text{E}{-23}"]),
    ("212_3", ["212_{(3)}"], ["212_{(4)}"]),
    ("x = 2, y = 3", ["(2, 3)", "y = 3, x = 2"], ["(3, 2)"]),
    ("y = 3, x = 2", ["(2, 3)"], [r"\left(3, 2\right)"]),
    ("1, 1, 2", ["2, 1, 1"], ["1, 2, 2"]),
    (r"25^\circ C", [], [r"25^\circ\text{F}", r"25 \text{ degrees Fahrenheit}"]),
    ("5 km north", ["5", r"5 \text{ km north}"], [r"5 \text{ km south}"]),
    ("20% increase", [r"20\%"], [r"20\% \text{ decrease}"]),
    (
        "$n/2$ for even $n$",
        ["n/2", r"\frac n2 \text{ when } n \text{ is even}"],
        [r"n/2 \text{ for odd } n", r"n/2 \text{ if } n \text{ is not even}"],
    ),
    (
        r"$n^2$ for $n \geq 1$",
        [r"n^2 \text{ for } n > 0", r"n^2 \text{ for all positive integers } n"],
        [r"n^2 \text{ for } n \le 1", r"n^2 \text{ for } n \ge 5"],
    ),
    (r"$2k\pi$, where $k$ is an integer", [], [r"2k\pi, k \in \mathbb{R}"]),
    ("$12$, attained at $x = 3$", [r"12 \text{ when } x = 3.0"], [r"12 \text{ at } x = 4"]),
]
UNMARKED = [
    (
        "3",
        [r"\boxed{3} apples", r"\boxed{3}. Million thanks", r"- \boxed{3}", r"\boxed{3} hundred-dollar bills"],
        [r"\boxed{3} million", r"$\boxed{3}\text{ million}$", r"$\boxed{3} \times 10^6$", r"$-\boxed{3}$"],
    ),
    ("3000000", [r"\(\boxed{3}\) million people", "<answer>3</answer> million"], [r"\boxed{3} billion"]),
    (r"So it is $\boxed{3}$ million.", [r"\boxed{3}", r"\boxed{3} million"], [r"\boxed{3} billion"]),
    ("5 (cm)", [r"\boxed{5} cm", r"\boxed{5} in all"], [r"$\boxed{5}$ km"]),
    (
        "$n/2$ for even $n$",
        [r"For odd $n$ there is none. So $\boxed{n/2}$ for even $n$."],
        [r"$\boxed{n/2}$ for odd $n$.", "The answer is $n/2$ for odd $n$.", "So we get $n/2$ for odd $n$."],
    ),
    ("3e-9", [r"It is $3 \times 10^{-9}$ m.", "It is 3 \u00d7 10\u207b\u2079 m/s\u00b2."], ["It is 3 x 10^9."]),
    ("9 (apples)", ["There are 9 apples in the basket."], ["There are not 9.", "There are 9 or more."]),
    ("5 (cm)", ["It is 5 centimeters long."], ["It is 5 km long."]),
    ("$(t+1, 2t)$ for all real numbers $t$", ["So we get $(t + 1, 2t)$ for any real $t$."], ["So we get $t$."]),
    (
        "5",
        ["It took \u2013 all in all \u2013 5 days."],
        ["x = \u20135", "So x = - 5.", "It is negative 5.", "3\u20135"],
    ),
    ("5", ["It is 5m long."], ["So x = \u00b15.", "So x > 5.", "It is 5 million.", "It is 5k.", "It is 5 and a half."]),
    ("5", ["The answer is 5 when x = 3."], ["It is **5** million.", "It is -**5**.", "It is $5bn.", "It is log 5."]),
    ("5", ["It is **5**!"], ["There are 5! ways.", "It is more than 5."]),
    ("13/4", ["She needs 3 and 1/4 cups.", "She needs 3 \u00b9\u2044\u2084 cups."], []),
    ("15 cm^2", ["It is 15 cm^2.", "It is 15 cm."], ["It is 15 cm\u00b3."]),
    ("30", [], ["It ends at 4:30.", "It is 30_4."]),
    ("4:30", ["So the bus leaves at 4:30 p.m."], ["So the bus leaves at 2:15."]),
    ("101_2", ["In binary it is 101_2."], ["That makes it 101_3."]),
    ("13/4", ["She needs 3 1/4 cups.", "She needs 3\u00bc cups."], ["She needs 1/4 cup."]),
    ("1/4", [], ["She needs 3 1/4 cups."]),
    ("Yes", ["Yes, she has 3 more than she needs.", "yes"], ["No, she has not.", "Yes. Or maybe no.", "Yes, no."]),
    ("Mrs. Hilt", ["The answer is Mrs. Hilt."], ["The answer is Mrs. Hilt or Tom.", "Tom has more than Mrs. Hilt."]),
]


def misjudged(built, reference, right, wrong, **prompt):
    scores = totals(built, group(0, right + wrong, answer=reference, **prompt))
    expected = [1] * len(right) + [0] * len(wrong)
    return [text for text, score, wanted in zip(right + wrong, scores, expected, strict=True) if score != wanted]


def boxed(answers):
    return [rf"So we get $\boxed{{{answer}}}$." for answer in answers]


@pytest.mark.parametrize(("reference", "right", "wrong"), BOXED)
def test_a_boxed_value(maths, reference, right, wrong):
    assert misjudged(maths, reference, boxed(right), boxed(wrong)) == []


@pytest.mark.parametrize(("reference", "right", "wrong"), UNMARKED)
def test_a_value_in_a_sentence(maths, reference, right, wrong):
    assert misjudged(maths, reference, right, wrong) == []


def test_a_factor_after_a_box_belongs_to_its_number(maths):
    with_factors = [r"$\boxed{3}\pi$", "\\boxed{3} \u03c0", r"$\boxed{3}\,\sqrt{2}$"]
    assert misjudged(maths, "3", [r"It is $\boxed{3}$. $\pi$ cancels."], with_factors) == []
    assert misjudged(maths, r"3\pi", with_factors[:2], with_factors[2:]) == []


def test_a_bound_is_an_answer_only_where_one_is_asked_for(maths):
    bounds = ["at least 3", "The answer is at most $3$.", r"\boxed{\text{at least } 3}", "#### At least 3 cats"]
    assert misjudged(maths, "3", ["She has at least 2, and in fact 3."], bounds, raw="How many cats has she?") == []
    assert misjudged(maths, "3", ["They need at least 3 buses."], [], raw="How many buses are needed?") == []
    assert misjudged(maths, "at least 3", ["at least 3"], []) == []


def test_the_question_may_make_a_scale_or_a_base_the_unit(maths):
    assert misjudged(maths, "7", ["She eats 7 dozen eggs."], ["7 million"], raw="How many dozens of eggs?") == []
    assert misjudged(maths, "101", boxed(["101_2"]), boxed(["101_3"]), raw="Write 5 in base $2$.") == []
    assert misjudged(maths, "3", [r"\boxed{3} million", "3M"], [], raw="How many million live there?") == []
    assert misjudged(maths, "3", boxed([r"3\text{M}"]), [], raw="What is its molarity?") == []
    assert misjudged(maths, "2000", [], boxed(["2k"]), raw="Let $k$ be an integer.") == []


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "72",
            [
                r"\boxed{72}. To check, 8 * 9 = 7",
                "#### 72\nTo check, 3",
                "<answer>72</answer> 3",
                r"<answer>\boxed{72}",
            ],
            ["72", "8 * 9 = 72. Next", "The answer is 72. Now", r"\boxed{72", "<answer>72", "#### 72"],
        ),
        ("72", [], ["#### Step 1: find 72\n", r"\boxed{4}. The final answer is 72", r"\boxed{5} <answer>72"]),
        ("72", [], [r"\boxed{72}. So the final answer is 73", "\\boxed{5}\n#### 72"]),
        ("B", [r"\boxed{B}, because"], ["Let us look at option B"]),
        ("x + 1", [r"\boxed{1 + x} is"], ["x + 1"]),
    ],
)
def test_only_a_finished_mark_counts_in_a_cut_reply(maths, reference, right, wrong):
    cut = [[completion(text, "length") for text in texts] for texts in (right, wrong)]
    assert misjudged(maths, reference, *cut) == []


def test_exact_does_not_count_an_answer_that_the_cut_left_open():
    right = [completion(text, "length") for text in ["7", "<answer>7</answer> That is"]]
    wrong = [completion(text, "length") for text in ["<answer>7", "<think>8 * 9</think> 7"]]
    with rewards({"exact": ExactSource()}, columns=["answer"]) as built:
        assert misjudged(built, "7", right, wrong) == []


@pytest.mark.parametrize("source", [MathSource(), ExactSource()])
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ({"target": ["Oslo", "Christiania"]}, "Oslo", "target"),
        ({"text": ["Oslo"], "answer_start": [17]}, "Oslo", "17"),
        ({"ground_truth": {"value": "Oslo", "aliases": ["Christiania"]}, "style": "rule"}, "Christiania", "rule"),
        ([{"role": "assistant", "content": "Oslo"}], "Oslo", "assistant"),
        ([["Oslo", "Christiania"]], "Oslo", "Bergen"),
        (np.array(["Oslo", "Christiania"]), "Oslo", "Bergen"),
        (b"Oslo", "Oslo", "Bergen"),
        (True, "true", "false"),
        (40.0, "40", "4"),
        (Decimal("2.50"), "2.5", "25"),
    ],
)
def test_an_answer_that_is_not_text_matches(source, answer, right, wrong):
    with rewards({"source": source}, columns=["answer"]) as built:
        assert misjudged(built, answer, [right], [wrong]) == []


def test_exact_takes_an_accented_letter_in_either_form():
    with rewards({"exact": ExactSource()}, columns=["answer"]) as built:
        assert misjudged(built, "cafe\u0301", ["caf\u00e9"], ["cafe"]) == []


@pytest.mark.parametrize("source", ["math", "exact"])
@pytest.mark.parametrize(
    "answer",
    [
        {"target": 24, "numbers": [4, 6]},
        *(pytest.param(one, marks=pytest.mark.slow) for one in ({"x": 1}, [[1, 2], [3, 4]], b"\xff", {1, 2})),
    ],
)
def test_an_answer_with_no_clear_reading_is_refused_before_the_first_step(tiny_llama, tmp_path, source, answer):
    rows = [{"prompt": f"Question {index}", "answer": "24"} for index in range(40)]
    rows.append({"prompt": "The last", "answer": answer})
    changes = {f"reward.{source}.weight": 1, "data.shuffle": False}
    with pytest.raises(UserError, match=r"41.*answer_column"):
        small_runs.train(tiny_llama, tmp_path / "run", data=rows, **changes)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize("source", [pytest.param(MathSource(), marks=pytest.mark.slow), ExactSource()])
def test_a_stored_run_that_has_such_an_answer_scores_it_as_it_did(source):
    with rewards({"source": source}, columns=["answer"]) as built:
        assert totals(built, group(0, ["25"], answer={"target": 24, "numbers": [4, 6]})) == [0]


def random_answers(generator):
    """For each kind of value: a reference, a right answer, and that answer changed in ways that matter."""
    a, b, c = generator.sample(range(2, 10), 3)
    n, power = generator.randint(11, 999), generator.randint(20, 40)
    dash = generator.choice("-\u2010\u2012\u2013\u2014\u2212")
    scale = generator.choice(["hundred", "thousand", "million", "billion", "dozen", "tenths"])
    unit, other_unit = generator.sample(["cm", "km", "kg", "hours", "feet", "liters"], 2)
    name = "".join(generator.sample("KLMNPQRS", 4))
    variable = generator.choice("cdstxy")
    digits = f"{n:b}"

    changed = [f"{n + 1}", f"{dash}{n}", f"{n}0", f"{n}.{a}", rf"{n} \text{{ {scale}}}", f"{n} {a}/{a + b}", f"{a}:{n}"]
    yield f"{n} ({unit})", rf"{n} \text{{ {unit}}}", [*changed, rf"{n} \text{{ {other_unit}}}", f"{n}^{a}"]
    times = r" \times 10^"
    changed = [f"{a}.{b}{times}{{{power}}}", f"{a}.{b}{times}{{-{power + 1}}}", f"{a}.{c}{times}{{-{power}}}", "0"]
    yield f"{a}.{b}e-{power}", f"{a}.{b}{times}{{{dash}{power}}}", changed
    changed = [f"{c} {b}/11", f"{c}{a}/11", f"{a}/11", f"{dash}{c} {a}/11"]
    yield f"{c * 11 + a}/11", f"{c} {a}/11", changed
    yield f"{a}:{b + 10}", f"0{a}:{b + 10}", [f"{2 * a}:{2 * b + 20}", f"{a}:{c + 10}", f"{b + 10}:0{a}"]
    yield f"{digits}_{a}", f"{digits}_{{{a}}}", [f"{digits}_{{{b}}}", f"{digits}0_{{{a}}}"]
    yield name, rf"\text{{{name}}}", [name[::-1], name[1:] + name[0], name[1:]]
    yield rf"\frac{{{a}}}{{{power}!}}", f"{a}/{power}!", [f"{a}/{power + 1}!", f"{b}/{power}!"]
    yield rf"{a}\sqrt{{{n}}} {variable}", rf"{a}{variable}\sqrt{{{n}}}", [rf"{a}\sqrt{{{n}}}"]
    yield f"$({a}t, {b})$ for all $t$", f"({a} t,{b})", ["t", f"({b}, {a}t)"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_no_change_that_matters_is_accepted(maths, seed):
    generator = random.Random(seed)
    for reference, right, changed in random_answers(generator):
        frame = generator.choice([r"So \boxed{%s}", "#### %s", "<answer>%s</answer>", "So the answer is $%s$."])
        assert misjudged(maths, reference, [frame % right], [frame % wrong for wrong in changed]) == [], reference
