// The API's kinds, flags and errors, in words for someone who has not read the manual.

const KINDS = {
  bt: "Scores the whole completion, and higher is better. Scores are comparable only within one prompt.",
  orm: "Gives each token the chance, from 0 to 1, that the answer is right.",
  prm: "Gives each step the chance, from 0 to 1, that it is not wrong.",
  value: "Gives each token the reward that a critic expects from there on.",
  math: "Gives 1 if the final answer equals the reference as mathematics, and 0 if not.",
  exact: "Gives 1 if the answer is the reference, letter for letter, and 0 if not.",
  format: "Gives 1 if the completion has the required format, and 0 if not.",
  length: "Gives 0 up to a limit on the length, and less the further a completion goes over it.",
  tests: "Runs the completion's code, and gives the share of the reference's tests that pass.",
  python: "Gives the number that a Python function on this server returns.",
  rubric: "Asks a language model to grade each completion.",
  verifier: "Asks a language model whether each completion is right.",
  pairwise: "Has a judge compare the completions in pairs, and gives each its share of wins.",
  sum: "Adds up its parts, each with a weight.",
  ensemble: "Pools the scores of its parts.",
  route: "Sends the completions to one of its parts.",
};

const FLAGS = {
  no_answer: "no answer was found",
  timeout: "the check ran out of time",
  crash: "the check crashed",
};

export function meaning(reward) {
  const sentences = [KINDS[reward.kind]];
  if (reward.parts) {
    sentences.push(`Parts: ${reward.parts.join(", ")}.`);
  }
  if (["orm", "prm", "value"].includes(reward.kind)) {
    sentences.push(`The score is ${aggregateWords(reward)}.`);
  }
  if (isRescaled(reward)) {
    sentences.push("This server then rescales the score.");
  }
  return sentences.join(" ");
}

function aggregateWords(reward) {
  const unit = reward.kind === "prm" ? "step" : "token";
  const words = {
    min: `that of the weakest ${unit}`,
    last: `that of the last ${unit}`,
    mean: `the mean over all ${unit}s`,
    product: `the product over all ${unit}s`,
    weighted: `a mean in which later ${unit}s count for more`,
  };
  return words[reward.defaults.aggregate];
}

export function isRescaled(reward) {
  return ["mean", "std", "clip"].some((setting) => setting in reward.defaults);
}

export function flagWords(flag) {
  return FLAGS[flag] ?? flag;
}

// The API's message counts items from 0, and may advise a setting that the page lacks.
export function reasonOf(error) {
  if (error.type === "no_verdict") {
    return "the judge gave no verdict";
  }
  return error.message.replace(/^item \d+: /, "");
}

// For a too_long error, such as ": 600 tokens, and the limit is 512". It is empty if the message has no figures.
export function sizeWords(error) {
  const figures = error.message.match(/(\d+) (\w+), and the limit is (\d+)/);
  if (!figures) {
    return "";
  }
  const [, size, unit, limit] = figures;
  return `: ${Number(size).toLocaleString("en")} ${unit}, and the limit is ${Number(limit).toLocaleString("en")}`;
}
