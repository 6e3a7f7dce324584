// Sends the form to the server, and shows what comes back.

import { byId } from "./dom.js";
import * as form from "./form.js";
import { cards } from "./results.js";
import { call, KeyRefused } from "./server.js";
import { reasonOf, sizeWords } from "./words.js";

// Short enough to fit beside any prompt that fits at all. A pairwise judge needs two.
const TINY_COMPLETIONS = ["0", "1"];

// The work under way, as an AbortController, or null.
let running = null;
// What the results on show were scored from, and their status line, or null.
let shown = null;

// Starts `work`, and drops whatever was under way, so that an older reply never overwrites a newer one.
async function start(work) {
  running?.abort();
  const own = new AbortController();
  running = own;
  form.clearProblems();
  showStatus();
  try {
    await work(own.signal);
  } catch (error) {
    if (!own.signal.aborted) {
      showFailure(error);
    }
  }
  if (running === own) {
    running = null;
    showStatus();
  }
}

async function ask(route, signal, body) {
  const reply = await call(route, { key: byId("key").value.trim(), body, signal });
  signal.throwIfAborted();
  return reply;
}

async function connect(signal) {
  const { models } = await ask("models", signal);
  if (!form.rewards.size) {
    form.offerRewards(models);
  }
  if (byId("unlock").contains(document.activeElement)) {
    byId("reward").focus();
  }
  byId("unlock").hidden = true;
}

async function score(signal) {
  if (!form.rewards.size) {
    await connect(signal);
  }
  const completions = form.completions();
  if (!completions.length) {
    throw new form.BoxProblem(byId("completion-1"), "Write a completion to score.");
  }
  const inputs = currentInputs();
  const body = form.requestBody();
  const reply = await ask("rerank", signal, body);
  const errors = reply.errors ?? [];
  const promptError = await findPromptError(body, errors, signal);

  const scored = cards(reply, completions, form.rewards.get(body.model));
  byId("ranking").replaceChildren(...scored);
  shown = { inputs, status: summary(body.model, scored.length, completions.length) };
  if (promptError) {
    form.showProblem(byId("prompt"), `The prompt is too long${sizeWords(promptError)}.`);
  } else {
    errors.forEach((error) => showItemError(error, completions[error.index]));
  }
  // Someone who has gone on typing is left where they are.
  if (inputs === currentInputs()) {
    scrollToOutcome();
  }
}

// The server measures a prompt and a completion together. If tiny completions do not fit either, it is the prompt.
async function findPromptError(body, errors, signal) {
  const tooLong = errors.filter(isTooLong);
  if (tooLong.length < body.completions.length) {
    return undefined;
  }
  const trial = await ask("rerank", signal, { ...body, completions: TINY_COMPLETIONS });
  return trial.errors?.find(isTooLong);
}

function isTooLong(error) {
  return error.type === "too_long";
}

function showItemError(error, { box, number }) {
  const [routeBox] = form.shownRouteBoxes();
  if (error.type === "bad_reference") {
    form.showProblem(byId("reference"), `The reward cannot use this: ${reasonOf(error)}.`);
  } else if (error.type === "unknown_route" && routeBox?.value) {
    form.showProblem(routeBox, `No route fits: ${reasonOf(error)}.`);
  } else if (error.type === "unknown_route" && routeBox) {
    form.showProblem(routeBox, "The reward needs this to choose a route.");
  } else if (isTooLong(error)) {
    form.showProblem(box, `Completion ${number} is too long, together with the prompt${sizeWords(error)}.`);
  } else {
    form.showProblem(box, `Completion ${number} could not be scored: ${reasonOf(error)}.`);
  }
}

function showFailure(error) {
  if (error instanceof KeyRefused) {
    byId("unlock").hidden = false;
    form.showProblem(byId("key"), error.message);
    byId("key").focus();
  } else if (error instanceof form.BoxProblem) {
    form.showProblem(error.box, error.message);
    error.box.focus();
  } else {
    byId("problem").textContent = error.message;
    scrollToOutcome();
  }
}

// On a phone, both a box's message and the results can be a screen away from the button.
function scrollToOutcome() {
  const outcome = document.querySelector(".problem:not(:empty)") ?? byId("results");
  outcome.scrollIntoView({ block: "nearest" });
}

function summary(rewardName, scored, sent) {
  if (scored === sent) {
    return `Scored by ${rewardName}, best first.`;
  }
  if (scored === 0) {
    return "Nothing was scored. The message in the form says why.";
  }
  return `Scored by ${rewardName}, best first. ${sent - scored} of ${sent} could not be scored.`;
}

// As text, to be compared. A blank box changes no result.
function currentInputs() {
  const completions = form.completions().map(({ number, text }) => [number, text]);
  return JSON.stringify({ ...form.draft(), completions });
}

function showStatus() {
  const isStale = shown !== null && shown.inputs !== currentInputs();
  let status = shown?.status ?? "Press Score to rank the completions.";
  if (running) {
    status = form.rewards.size ? "Scoring…" : "Asking the server for its rewards…";
  } else if (isStale) {
    status = "These results are out of date. Press Score to renew them.";
  }
  byId("results").classList.toggle("busy", running !== null);
  byId("results").classList.toggle("stale", isStale && !running);
  // A screen reader would repeat it at each keystroke.
  if (byId("status").textContent !== status) {
    byId("status").textContent = status;
  }
}

function onSubmit(formId, work) {
  byId(formId).onsubmit = (event) => {
    event.preventDefault();
    start(work);
  };
}

byId("form").oninput = (event) => {
  if (event.target.ariaInvalid) {
    form.clearProblem(event.target);
  }
  form.saveDraft();
  showStatus();
};
onSubmit("form", score);
onSubmit("unlock", connect);
form.fillForm();
start(connect);
