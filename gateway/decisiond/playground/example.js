// What the page opens with.

export const EXAMPLE = {
  state:
    "I ordered a desk lamp on 3 March (order 1001) and it arrived on time, but my card was charged twice. " +
    "Please send the second payment back. This is the third time I have written to you about it.",
  questions: [
    { id: "refund", type: "noul", instructions: "Does the customer ask for a refund?" },
    {
      id: "team",
      type: "choice",
      instructions: "Which team should handle this?",
      outcomes: [
        { key: "billing", text: "charges and refunds" },
        { key: "shipping", text: "late or lost parcels" },
        { key: "technical", text: "errors and outages" },
      ],
    },
    {
      id: "mood",
      type: "score",
      instructions: "How does the customer feel?",
      outcomes: [{ text: "happy" }, { text: "annoyed" }, { text: "furious" }],
    },
  ],
};
