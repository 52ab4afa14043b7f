import random
from fractions import Fraction

import psutil
import pytest

from rlhf.config.schema.rewards import MathSource
from rlhf.rewards.math.algebra import load_algebra
from rlhf.rewards.math.answers import quick_verdict
from tests.rewards.helpers import completion, group, rewards, score, totals

WORKED = "She sold 48/2 = <<48/2=24>>24 in May.\nThat is 48+24 = <<48+24=72>>72 in all.\n#### 72"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (WORKED, WORKED),
        ("72", WORKED),
        (r"So it is \boxed{72}, after 3 steps.", "72"),
        (r"First \boxed{5}. No, that forgets May: \boxed{72}", 72),
        ("#### 72\nThat took 3 steps.", "72"),
        ("#### Step 1: add 48 and 24\nThe sum is 72.", "72"),
        ("8 * 9 = 72\n\n**72**", "72"),
        ("<think>Is it 5? \\boxed{5}</think>It is 72.", "72"),
        ("<think>5</think> <answer>72</answer> 3", "72"),
        ("<answer>She sold 24 and then 48, so 72 clips.</answer>", "72"),
        (r"<answer>#### \boxed{72}</answer>", "72"),
        ("The area is 72 cm^2.", "72"),
        (r"\boxed{72 \text{ square feet}}", "72"),
        ("It costs $1,000.", "1000"),
        (r"\boxed{1{,}000}", "1,000"),
        (r"\boxed{\$5.00}", "5"),
        ("5", "$5"),
        ("He is left with -$5", "-5"),
        ("16-3=13", "13"),
        ("1/2", "0.5"),
        ("It is .5", "1/2"),
        (r"\boxed{-\dfrac{1}{2}}", -0.5),
        (r"That is $\frac{2}{4}$.", r"\frac{1}{2}"),
        (r"\boxed{1\frac{1}{2}}", "1.5"),
        ("50%", "50"),
        (r"\boxed{50\%}", "0.5"),
        ("007", "7"),
        ("8", ["7", "8"]),
        ("72", "She pays $5 and then $72"),
        (r"\boxed{x = 72}", "72"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}"),
        ("So we get $1 + x^2$.", r"Expanding gives $\boxed{x^2+1}$."),
        (r"\boxed{2}, \boxed{1}", "1, 2"),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}"),
        ("That makes 12 500 bricks.", "12500"),
        ("Das kostet 3,75 Euro.", "3.75"),
        ("Es sind 0,125 Liter.", "1/8"),
        (r"\boxed{1.234,5}", "1234.5"),
        ("It is 0.125", "0,125"),
        ("It is 1250", "1 250"),
        ("It is 7.5", "7,5"),
        (r"\boxed{5, 7}", "7,5"),
        (r"\boxed{41,\! 000}", "41000"),
        ("It rises by 25 percent.", "0.25"),
        ("0.142857", "1/7"),
        ("It is 2/3", 2 / 3),
        (r"So we get $\cfrac25$.", "0.4"),
        (r"The side is $\sqrt{49}$.", "7"),
        (r"So $y = 3 + 4 = 7$, for any $n$.", "7"),
        ("The answer is 72. That took 3 steps.", "72"),
        ("The answer is 72 because there are 8 rows of 9.", "72"),
        ("The answer is 71. Wait, I miscounted: it is 72.", "72"),
        ("Answer: She has 8 rows.\n8 * 9 = 72", "72"),
        (r"So $p = \frac{2}{7} \approx 0.29$.", "2/7"),
        (r"So $p = \frac{2}{7} \approx 0.29$.", "0.29"),
        (r"The tax is \boxed{12}. With 60 more, the final answer is 72.", "72"),
        ("The answer is 72. I used 2 methods. However, do check it.", "72"),
        ("We get 72 g of CO2.", "72"),
        ("72<|reserved_special_token_5|>", "72"),
        (r"\boxed{3} cats and \boxed{4} dogs", "3, 4"),
        (r"$a = \boxed{3}$ and $b = \boxed{4}$", "3, 4"),
    ],
)
def test_a_right_answer_earns_one(maths, text, answer):
    assert totals(maths, group(0, [text], answer=answer)) == [1]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("", "72"),
        ("No idea.", "72"),
        (WORKED.replace("#### 72", "#### 73"), WORKED),
        ("24", WORKED),
        ("-72", "72"),
        ("720", "72"),
        ("72.5", "72"),
        ("1,072", "72"),
        ("1/72", "72"),
        ("0.5%", "50%"),
        ("1000001", "1000000"),
        ("It is 72. No, it is 73.", "72"),
        (r"72, so \boxed{73}", "72"),
        (r"\boxed{}", "72"),
        ("<think>72</think>", "72"),
        (r"<think>\boxed{72}</think>It is 5.", "72"),
        (r"<think>So \boxed{72}", "72"),
        ("<think>a</think>72<think>72", "72"),
        ("70, 71, 72", "72"),
        ("70 71 72 72", "72"),
        ("- 71\n- 72", "72"),
        ("It is 71 or maybe 72.", "72"),
        ("#### 72 or 73", "72"),
        ("#### 71\n#### 72", "72"),
        (r"\boxed{71} \boxed{72}", "72"),
        (r"$\boxed{71}$ or $\boxed{72}$", "72"),
        (r"\boxed{71, 72}", "72"),
        (r"\boxed{72 \text{ or 73}}", "72"),
        (r"\boxed{\{71, 72\}}", "72"),
        (r"\boxed{\pm 72}", "72"),
        ("<answer>71</answer><answer>72</answer>", "72"),
        ("8 * 9", "72"),
        ("8 * 9", "9"),
        (r"It is $\sqrt{2}$", "2"),
        (r"It is $\frac{\pi}{2}$", "2"),
        (r"\boxed{2\pi}", "2"),
        ("2", r"\frac{\pi}{2} \text{ radians in all}"),
        ("1", "xyz + 1"),
        ("1/0", "1"),
        ("It is 125", "0,125"),
        ("It is 0,125", "125"),
        ("It is 1,250", "1.25"),
        ("The point is (3,5)", "3.5"),
        ("0.143", "1/7"),
        ("0.0000002", "0.0000001"),
        (r"So $p = 2/7 \approx 0.5$.", "2/7"),
        (r"\boxed{72}. So the final answer is 73.", "72"),
        ("It is H2O", "2"),
        (r"The area is $3\pi$.", "3"),
        ("The area is 3\u03c0.", "3"),
        ("So it is $5x$.", "5"),
        ("So it is $8 * 9$.", "72"),
        ("The answer is 72. No, it is 73.", "72"),
        ("The answer is 72. Or 73.", "72"),
        ("The answer is 72 or 73.", "72"),
        ("Answer:\n72\n73", "72"),
        (r"\boxed{71} apples or \boxed{72} apples", "72"),
    ],
)
def test_anything_else_earns_nothing(maths, text, answer):
    assert totals(maths, group(0, [text], answer=answer)) == [0]


@pytest.mark.parametrize("reference", ["B", "(B)", "b", r"\text{(B)}", "B) Lyon", r"Paris is out, so \boxed{B}."])
def test_a_letter_is_found_however_the_choice_is_worded(maths, reference):
    right = [
        "B",
        "So the answer is (B).",
        "Answer: **B**",
        "the answer is b.",
        "B) Lyon",
        "B. Because A is not on the Rh\u00f4ne.",
        "A city on the Rh\u00f4ne is needed, so I pick option B.",
        "(A) is too far north and (C) is a port. The correct option is (B) Lyon, with 2 rivers.",
        "B is correct, whereas C lies on the coast.",
        "The answer is A. Hmm, no. The answer is B.",
        "It is not A. It is B.",
        r"\boxed{\textbf{(B)}\ 12}",
        "<think>A? C?</think><answer>B</answer>",
    ]
    wrong = [
        "So the answer is (C).",
        "The answer is A or B.",
        "The answer is B or C.",
        "The answer is B, or perhaps option C.",
        "The answer is B. No, wait, it is C.",
        "(A) Paris\n(B) Lyon\n(C) Nice",
        "A B C D",
        "The answer is not B.",
        "B is wrong.",
        "Bordeaux",
        r"B looks good, but \boxed{C}",
        r"\boxed{A} \boxed{B}",
        r"\boxed{2B}",
        "The answer is $B + 1$.",
        "<think>The answer is B.",
    ]
    scores = dict(zip(right + wrong, totals(maths, group(0, right + wrong, answer=reference)), strict=True))
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


def test_the_article_and_the_pronoun_are_no_choices(maths):
    texts = ["A cat has four legs.", "The answer is a mystery.", "The answer is A because it fits.", "I think it is A."]
    assert totals(maths, group(0, texts, answer="A")) == [0, 0, 1, 1]
    assert totals(maths, group(0, ["I do not know.", "The answer is (I)."], answer="I")) == [0, 1]


def test_an_option_s_text_counts_where_the_reference_gives_it(maths):
    assert totals(maths, group(0, ["It is 12.", "It is 13.", "(C) 12"], answer="(B) 12")) == [1, 0, 0]


def test_degenerate_completions_are_graded_without_algebra():
    pieces = [
        "9",
        "9 ",
        "9,999",
        "1/",
        " ",
        "#",
        "$",
        "{",
        "\\boxed{",
        "\\(",
        "<answer>",
        "</think>",
        "ab",
        "\\text{",
        "\\$",
    ]
    before = set(psutil.Process().children())
    with rewards({"math": MathSource()}, columns=["answer"]) as built:
        assert totals(built, group(0, [piece * 10_000 + " it is 3" for piece in pieces], answer="72")) == [0] * 15
        assert set(psutil.Process().children()) == before


def test_a_row_with_no_answer_is_left_out(maths):
    assert totals(maths, group(0, "1", answer=None), group(1, "1", answer=" "), group(2, "0", answer=0)) == [
        None,
        None,
        1,
    ]


def test_nan_from_pandas_is_no_answer(maths):
    assert totals(maths, group(0, "1", answer=float("nan"))) == [None]


@pytest.mark.parametrize(
    ("start", "end"), [("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>"), ("<reasoning>", "</reasoning>")]
)
def test_every_reasoning_block_that_a_template_may_open_hides_its_answers(maths, start, end):
    texts = [f"{start}It is 72", f"{start}\\boxed{{72}}{end}It is 5.", f"{start}\\boxed{{5}}{end}It is 72."]
    assert totals(maths, group(0, texts, answer="72")) == [0, 0, 1]


def test_an_answer_is_never_executed(maths, tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    forms = ["%s", r"\text{%s}", r"1 + \text{%s}", r"\begin{pmatrix}\text{%s}\end{pmatrix}", r"\{\text{%s}, 1\}"]
    assert totals(maths, group(0, [rf"\boxed{{{form % code}}}" for form in forms], answer="x")) == [0] * 5
    assert not (tmp_path / "ran").exists()


def test_require_stop_gives_a_cut_completion_nothing(maths):
    texts = group(0, ["72", completion(r"\boxed{72}", "length")], answer="72")
    with rewards({"math": MathSource(require_stop=True)}, columns=["answer"]) as strict:
        assert (totals(strict, texts), totals(maths, texts)) == ([1, 0], [1, 1])


def test_an_answer_that_hangs_is_wrong_and_counted():
    with rewards({"math": MathSource(timeout=0.5)}, columns=["answer"]) as built:
        scores = score(built, group(0, [r"\boxed{9^{9^{9^{9}}}}", "72"], answer="72"))
    assert [(one.total, one.extras["reward/math/timed_out"]) for one in scores] == [(0, 1), (1, 0)]


def test_the_quick_path_agrees_with_math_verify():
    generator, are_equal = random.Random(0), load_algebra()

    def write(value):
        sign, top, bottom = "-" * (value < 0), abs(value.numerator), value.denominator
        forms = [f"{top}/{bottom}", rf"\frac{{{top * 2}}}{{{bottom * 2}}}", f"{top / bottom:.2f}", f"{top / bottom:,}"]
        return sign + generator.choice(forms)

    for _ in range(40):
        value = Fraction(generator.randint(-9000, 9000), generator.choice([1, 2, 4]))
        other = generator.choice([value, value, -value, value + Fraction(1, 4)])
        pair = write(value), write(other)
        assert quick_verdict(*pair) == are_equal(pair) == (value == other), pair
