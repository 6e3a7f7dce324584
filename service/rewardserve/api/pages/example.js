// What the page opens with.

export const EXAMPLE = {
  prompt: "A box holds 12 eggs. How many eggs are in 3 boxes?",
  completions: [
    "Each box has 12 eggs.\n\nSo 3 boxes have 3 * 12 = 36 eggs.",
    "Each box has 12 eggs.\n\nSo 3 boxes have 3 * 12 = 38 eggs.",
  ],
  reference: "36",
};
