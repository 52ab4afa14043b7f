// The browser of completions. Text enters the page only as text nodes, never as markup.
"use strict";

const GROUPS_PER_PAGE = 4;
const COLOURINGS = { advantage: "advantage", kl: "KL", none: "nothing" };
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("samples").textContent);
let steps = [];
let shown = GROUPS_PER_PAGE;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function number(value) {
  const size = Math.abs(value);
  return size >= 1e6 || (size > 0 && size < 1e-3) ? value.toExponential(1) : value.toFixed(size < 10 ? 3 : 1);
}

// Keeps the choice where it is still on offer, and hides a menu that offers none.
function offer(id, options) {
  const select = byId(id);
  const previous = select.value;
  select.replaceChildren(...options.map(([value, name]) => new Option(name, value)));
  if (options.some(([value]) => String(value) === previous)) select.value = previous;
  select.parentElement.hidden = options.length < 2;
}

// The size that gets full colour: a high quantile, so that one outlier does not wash out the rest.
function colourScale(completions, colouring) {
  const sizes = Float64Array.from(completions.flatMap((each) => each[colouring] ?? []).filter(Boolean), Math.abs).sort();
  return sizes[Math.floor(sizes.length * 0.95)] ?? 1;
}

function colouredTokens(completion, colouring, scale) {
  return completion.tokens.map((token, index) => {
    const span = element("span", completion.written?.[index] === 0 ? "token read" : "token", token);
    const value = completion[colouring][index];
    if (value == null) return span;
    const strength = 0.55 * Math.min(Math.abs(value) / scale, 1);
    span.style.background = `rgb(var(${value < 0 ? "--below" : "--above"}) / ${strength.toFixed(2)})`;
    span.title = `${COLOURINGS[colouring]} ${number(value)}`;
    return span;
  });
}

function conversation(messages) {
  return messages.map(({ role, text, reward }) =>
    element(
      "div",
      role === "assistant" ? "message" : "message read",
      element("div", "role", role),
      element("div", "said", text),
      element("div", "role", reward === null ? "" : number(reward)),
    ),
  );
}

function row(className, score, content, facts) {
  return element(
    "div",
    `row ${className}`,
    element("div", "score", score === null ? "unscored" : number(score)),
    element("div", "text", ...content),
    element("div", "facts", ...facts.map((fact) => element("bdi", "", fact))),
  );
}

function completionRow(completion, colouring, scale) {
  const sources = Object.entries(completion.rewards);
  const facts = sources
    .filter(([, value]) => sources.length > 1 || value !== completion.score)
    .map(([name, value]) => `${name} ${value === null ? "none" : number(value)}`);
  if (completion.cut) facts.push("cut at the limit");
  facts.push(...(completion.facts ?? []));
  let content = completion.messages ? conversation(completion.messages) : [completion.text];
  if (completion[colouring]) content = colouredTokens(completion, colouring, scale);
  return row(completion.messages ? "completion episode" : "completion", completion.score, content, facts);
}

// The data comes best first. What has no score stays last in either order.
function ordered(items, key) {
  if (byId("order").value === "best first") return items;
  return [...items.filter((item) => item[key] !== null).reverse(), ...items.filter((item) => item[key] === null)];
}

function groupCard(group, colouring, scale) {
  const facts = group.count > 1 ? [`mean of ${group.count}`] : [];
  if (group.completions.length < group.count) facts.push(`${group.completions.length} shown, the best and the worst`);
  const rows = ordered(group.completions, "score").map((each) => completionRow(each, colouring, scale));
  return element("article", "card group", row("prompt", group.mean, [group.prompt], facts), ...rows);
}

function draw() {
  const step = steps[byId("step").value];
  const completions = step.groups.flatMap((group) => group.completions);
  const colouring = byId("colour").value;
  const scale = colourScale(completions, colouring);
  const groups = ordered(step.groups, "mean");
  const mean = step.mean === null ? "Nothing was scored" : `Mean score ${number(step.mean)}`;
  const part = groups.length < step.count ? `; this page holds ${groups.length} of them, the best and the worst` : "";
  byId("step-name").textContent = `step ${step.step}`;
  byId("status").textContent = `${mean} over ${step.count} ${step.count === 1 ? "prompt" : "prompts"}${part}.`;
  byId("scale").hidden = colouring === "none";
  const meaning = colouring === "kl" ? "log-probability over the reference's" : "advantage";
  byId("scale").replaceChildren(`${meaning}: ${number(-scale)}`, element("i", "ramp"), number(scale));
  byId("groups").replaceChildren(...groups.slice(0, shown).map((group) => groupCard(group, colouring, scale)));
  byId("more").hidden = shown >= groups.length;
}

// Another run or set opens at the step nearest to the one in view, and at first on the last.
function load() {
  const wanted = steps[byId("step").value]?.step ?? Number.MAX_SAFE_INTEGER;
  const { sets } = runs[byId("run").value];
  offer("set", Object.keys(sets).map((name) => [name, name]));
  steps = sets[byId("set").value];
  const distances = steps.map(({ step }) => Math.abs(step - wanted));
  byId("step").max = steps.length - 1;
  byId("step").value = distances.indexOf(Math.min(...distances));
  const logged = (key) => steps.some((step) => step.groups.some((group) => group.completions.some((each) => each[key])));
  if (byId("colour").length < 2) byId("colour").replaceChildren();
  const isFirstOffer = !byId("colour").length;
  offer("colour", Object.entries(COLOURINGS).filter(([key]) => key === "none" || logged(key)));
  if (isFirstOffer && logged("messages")) byId("colour").value = "none"; // Episodes open as conversations.
  shown = GROUPS_PER_PAGE;
  draw();
}

offer("run", runs.map((run, index) => [index, run.name]));
for (const id of ["run", "set"]) byId(id).addEventListener("change", load);
for (const id of ["order", "colour", "step"]) byId(id).addEventListener("input", draw);
byId("more").addEventListener("click", () => {
  shown += 4 * GROUPS_PER_PAGE;
  draw();
});
load();
