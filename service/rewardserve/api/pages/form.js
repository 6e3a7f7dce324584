// The form: its boxes, what they hold, and the messages beside them.

import { byId, fromTemplate, make } from "./dom.js";
import { EXAMPLE } from "./example.js";
import { meaning } from "./words.js";

// Two servers behind one proxy share the browser's storage.
const DRAFT_KEY = `rewardserve ${location.pathname}`;
const KINDS_WITH_NO_REFERENCE = ["bt", "orm", "prm", "value", "format", "length", "sum", "ensemble", "route"];

// By name, as /models gives them. It is empty until the server has answered.
export const rewards = new Map();

const opening = { lines: true, json: false, routes: {}, ...EXAMPLE, ...savedDraft() };

// A fault that is shown at the box which holds its cause.
export class BoxProblem extends Error {
  constructor(box, message) {
    super(message);
    this.box = box;
  }
}

export function fillForm() {
  byId("prompt").value = opening.prompt;
  byId("reference").value = opening.reference;
  byId("lines").checked = opening.lines;
  byId("json").checked = opening.json;
  for (const text of opening.completions) {
    addCompletion(text);
  }
  byId("reward").onchange = fitToReward;
  byId("add").onclick = () => {
    addCompletion("").focus();
    announceChange();
  };
}

export function offerRewards(models) {
  for (const reward of models) {
    rewards.set(reward.name, reward);
    const option = make("option", { value: reward.name }, `${reward.name} (${reward.kind})`);
    option.selected = reward.default;
    byId("reward").append(option);
  }
  if (rewards.has(opening.reward)) {
    byId("reward").value = opening.reward;
  }
  const routeKeys = new Set(models.map((reward) => reward.by).filter(Boolean));
  for (const key of routeKeys) {
    addRoute(key);
  }
  fitToReward();
}

// Shows only the fields that the chosen reward, or a part of it, reads.
function fitToReward() {
  const reward = rewards.get(byId("reward").value);
  const used = withParts(reward);
  byId("meaning").textContent = meaning(reward);
  byId("lines-field").hidden = !used.some((part) => part.kind === "prm");
  byId("reference-field").hidden = !used.some(mayReadReference);
  for (const box of routeBoxes()) {
    box.closest(".field").hidden = !used.some((part) => part.by === box.dataset.key);
  }
  clearProblems();
}

function withParts(reward) {
  const parts = (reward.parts ?? []).map((name) => rewards.get(name));
  return [reward, ...parts.flatMap(withParts)];
}

function mayReadReference(reward) {
  return reward.rendering === "reference" || !KINDS_WITH_NO_REFERENCE.includes(reward.kind);
}

function addRoute(key) {
  const field = fromTemplate("route-field");
  const box = field.querySelector("input");
  box.dataset.key = key;
  box.value = opening.routes[key] ?? "";
  labelBox(box, `route-${routeBoxes().length}`, key);
  byId("routes").append(field);
}

function addCompletion(text) {
  const field = fromTemplate("completion-field");
  const box = field.querySelector("textarea");
  box.value = text;
  field.querySelector("button").onclick = () => removeCompletion(field);
  byId("completions").append(field);
  numberCompletions();
  return box;
}

function removeCompletion(field) {
  const neighbour = field.nextElementSibling ?? field.previousElementSibling;
  field.remove();
  numberCompletions();
  neighbour.querySelector("textarea").focus();
  announceChange();
}

function numberCompletions() {
  const boxes = completionBoxes();
  for (const [index, box] of boxes.entries()) {
    const number = index + 1;
    labelBox(box, `completion-${number}`, `Completion ${number}`);
    const remove = box.closest(".field").querySelector("button");
    remove.ariaLabel = `Remove completion ${number}`;
    remove.hidden = boxes.length === 1;
  }
}

function labelBox(box, id, text) {
  const label = box.closest(".field").querySelector("label");
  label.textContent = text;
  label.htmlFor = id;
  box.id = id;
  problemOf(box).id = `${id}-problem`;
  box.setAttribute("aria-describedby", `${id}-problem`);
}

// Adding or removing a box counts as an edit, as typing does.
function announceChange() {
  byId("form").dispatchEvent(new Event("input"));
}

function completionBoxes() {
  return [...byId("completions").querySelectorAll("textarea")];
}

function routeBoxes() {
  return [...byId("routes").querySelectorAll("input")];
}

export function shownRouteBoxes() {
  return routeBoxes().filter(isShown);
}

function isShown(element) {
  return !element.closest("[hidden]");
}

// Those that are not blank.
export function completions() {
  const all = completionBoxes().map((box, index) => ({ box, number: index + 1, text: box.value }));
  return all.filter(({ text }) => text.trim());
}

// The body for /rerank. A half of a surrogate pair, which a careless paste can leave, becomes U+FFFD.
export function requestBody() {
  const body = {
    model: byId("reward").value,
    prompt: byId("prompt").value.toWellFormed(),
    completions: completions().map(({ text }) => text.toWellFormed()),
    reference: reference(),
    details: true,
    on_error: "null",
  };
  if (isShown(byId("lines")) && byId("lines").checked) {
    body.step_separator = "\n";
  }
  const routed = shownRouteBoxes().filter((box) => box.value);
  if (routed.length) {
    body.metadata = routeValues(routed);
  }
  return body;
}

function routeValues(boxes) {
  return Object.fromEntries(boxes.map((box) => [box.dataset.key, box.value]));
}

// Text unless the user says otherwise, since `[2, 5]` is both an interval and a JSON list.
function reference() {
  const box = byId("reference");
  if (!isShown(box) || !box.value.trim()) {
    return null;
  }
  if (!byId("json").checked) {
    return box.value;
  }
  try {
    return JSON.parse(box.value, keepDigits);
  } catch {
    throw new BoxProblem(box, "This is not valid JSON. Correct it, or untick the box to send it as text.");
  }
}

// JavaScript would round a long integer. Where the browser can, a number is sent as it was typed.
function keepDigits(key, parsed, context) {
  if (typeof parsed === "number" && JSON.rawJSON) {
    return JSON.rawJSON(context.source);
  }
  return parsed;
}

export function showProblem(box, message) {
  box.ariaInvalid = "true";
  problemOf(box).textContent = message;
}

export function clearProblem(box) {
  box.ariaInvalid = null;
  problemOf(box).textContent = "";
}

export function clearProblems() {
  for (const box of document.querySelectorAll("[aria-invalid]")) {
    clearProblem(box);
  }
  byId("problem").textContent = "";
}

function problemOf(box) {
  return box.closest(".field").querySelector(".problem");
}

// All that the user has entered, but for the key.
export function draft() {
  return {
    reward: byId("reward").value || opening.reward,
    lines: byId("lines").checked,
    prompt: byId("prompt").value,
    reference: byId("reference").value,
    json: byId("json").checked,
    routes: { ...opening.routes, ...routeValues(routeBoxes()) },
    completions: completionBoxes().map((box) => box.value),
  };
}

export function saveDraft() {
  try {
    sessionStorage.setItem(DRAFT_KEY, JSON.stringify(draft()));
  } catch {
    // The storage is full or turned off. The page works without it.
  }
}

function savedDraft() {
  try {
    return JSON.parse(sessionStorage.getItem(DRAFT_KEY));
  } catch {
    return null;
  }
}
