// One card for each scored completion.

import { fromTemplate, make } from "./dom.js";
import { flagWords, isRescaled } from "./words.js";

// `completions` has the text and the box's number of each that was sent. Those with no score get no card.
export function cards(reply, completions, reward) {
  const scored = reply.ranking.filter((rank) => rank.score !== null);
  return scored.map(({ index, score }) => {
    const place = 1 + scored.findIndex((rank) => rank.score === score);
    const { number, text } = completions[index];
    const detail = reply.details[index];
    const header = make(
      "div",
      { className: "row" },
      make("span", { className: "place", title: "Rank" }, place),
      make("h3", {}, `Completion ${number}`),
      make("span", { className: "score" }, rounded(score)),
    );
    return make("li", { className: "card" }, header, ...textViews(text, detail, reward), factList(detail));
  });
}

function rounded(number) {
  return number.toFixed(3);
}

function shade(element, share) {
  element.classList.add("shaded");
  element.style.setProperty("--share", share);
}

function indexOfLowest(numbers) {
  return numbers.indexOf(numbers.reduce((a, b) => Math.min(a, b)));
}

function textViews(text, detail, reward) {
  // Offsets count code points, and JavaScript's strings do not.
  const characters = Array.from(text);
  if (detail.steps) {
    return [stepList(characters, detail.steps)];
  }
  if (detail.tokens) {
    return tokenViews(characters, detail.tokens, reward);
  }
  return [make("p", { className: "text", dir: "auto" }, text)];
}

function stepList(characters, steps) {
  const weakest = indexOfLowest(steps.map((step) => step.score));
  const list = make("ol", { className: "steps" });
  for (const [index, step] of steps.entries()) {
    const name = make("span", {}, `Step ${index + 1}`);
    const verdict = make("span", { className: "verdict" }, `${step.label} · ${rounded(step.score)}`);
    const text = characters.slice(step.start, step.end).join("");
    const item = make(
      "li",
      { className: "step" },
      make("div", { className: "row spread" }, name, verdict),
      make("p", { className: "text", dir: "auto" }, text),
    );
    shade(item, step.score);
    if (index === weakest && steps.length > 1) {
      item.classList.add("weakest");
      name.append(" · ", make("strong", {}, "weakest"));
    }
    list.append(item);
  }
  return list;
}

// The shaded text, and under it the controls that read out one token at a time.
function tokenViews(characters, { probs, values, offsets }, reward) {
  const numbers = probs ?? values;
  const decisive = decisiveIndex(numbers, reward.defaults.aggregate);
  const paragraph = make("p", { className: "text tokens", dir: "auto" });
  const tokens = [];
  let shown = 0;
  for (const [index, [start, end]] of offsets.entries()) {
    const isLast = index === offsets.length - 1;
    const { element, name } = tokenView(characters, { start, end, shown, isLast });
    shade(element, probs ? probs[index] : sigmoid(values[index]));
    let reading = `Token ${index + 1} of ${offsets.length}, ${name}: ${rounded(numbers[index])}.`;
    if (index === decisive) {
      element.classList.add("decisive");
      reading += isRescaled(reward) ? " This is the score, before it is rescaled." : " This is the score.";
    }
    paragraph.append(characters.slice(shown, start).join(""), element);
    tokens.push({ element, reading });
    shown = Math.max(shown, end);
  }
  paragraph.append(characters.slice(shown).join(""));
  return [paragraph, tokenPicker(tokens, decisive ?? 0)];
}

function sigmoid(number) {
  return 1 / (1 + Math.exp(-number));
}

// The token whose value is the score, or null where all of them count.
function decisiveIndex(numbers, aggregate) {
  if (aggregate === "last") {
    return numbers.length - 1;
  }
  if (aggregate === "min") {
    return indexOfLowest(numbers);
  }
  return null;
}

// Earlier tokens have shown the characters before `shown`. A token with no visible text of its own gets a mark.
function tokenView(characters, { start, end, shown, isLast }) {
  const ownText = characters.slice(Math.max(start, shown), end).join("");
  const quoted = `“${characters.slice(start, end).join("").replaceAll("\n", "↵")}”`;
  const element = make("span", { className: "token" }, ownText);
  if (start === end) {
    element.dataset.mark = isLast ? "end" : "·";
    return { element, name: isLast ? "the end of the turn" : "from the chat template" };
  }
  if (!ownText) {
    element.dataset.mark = "·";
    return { element, name: `a further part of ${quoted}` };
  }
  if (ownText.startsWith("\n")) {
    element.dataset.mark = "↵";
  }
  return { element, name: quoted };
}

function tokenPicker(tokens, first) {
  const picker = fromTemplate("token-picker");
  const slider = picker.querySelector("input");
  slider.max = tokens.length - 1;
  let chosen = tokens[first];

  function choose(index) {
    slider.value = index;  // The slider holds it within the range.
    chosen.element.classList.remove("chosen");
    chosen = tokens[slider.valueAsNumber];
    chosen.element.classList.add("chosen");
    picker.querySelector("output").textContent = chosen.reading;
    slider.ariaValueText = chosen.reading;
  }

  function moveTo(index) {
    choose(index);
    chosen.element.scrollIntoView({ block: "nearest" });
  }

  for (const [index, { element }] of tokens.entries()) {
    element.onclick = () => choose(index);
    // Not on entering, which a token also does when it scrolls under a resting pointer.
    element.onmousemove = () => choose(index);
  }
  slider.oninput = () => moveTo(slider.valueAsNumber);
  picker.querySelector(".previous").onclick = () => moveTo(slider.valueAsNumber - 1);
  picker.querySelector(".next").onclick = () => moveTo(slider.valueAsNumber + 1);
  choose(first);
  return picker;
}

function factList(detail) {
  const list = make("dl", { className: "facts" });
  for (const [name, fact] of [...partFacts(detail), ...ownFacts(detail)]) {
    list.append(make("dt", {}, name), make("dd", {}, fact));
  }
  list.hidden = !list.hasChildNodes();
  return list;
}

function partFacts({ route, parts = {}, objectives = {}, flags = {}, extras = {} }) {
  const facts = [];
  if (route) {
    facts.push(["Route", route]);
  }
  for (const [name, score] of Object.entries({ ...parts, ...objectives })) {
    const notes = [rounded(score)];
    if (Object.hasOwn(flags, name)) {
      notes.push(flagWords(flags[name]));
    }
    if (Object.hasOwn(extras, name)) {
      notes.push(JSON.stringify(extras[name]));
    }
    facts.push([name, notes.join(" · ")]);
  }
  return facts;
}

function ownFacts({ answer, passed, record, extra, flag, truncated }) {
  const facts = [];
  if (passed) {
    facts.push(["Tests passed", `${passed.filter(Boolean).length} of ${passed.length}`]);
  }
  if (answer) {
    facts.push([passed ? "Code tested" : "Answer compared", answer]);
  }
  if (record) {
    facts.push(["Against the others", `won ${record.wins}, tied ${record.ties}, lost ${record.losses}`]);
  }
  if (extra) {
    facts.push(["From the function", JSON.stringify(extra)]);
  }
  if (flag) {
    facts.push(["Flag", flagWords(flag)]);
  }
  if (truncated) {
    facts.push(["Cut short", "the text was too long, so only part of it was scored"]);
  }
  return facts;
}
