# decisiond serve --config config/demo.yaml
models:
  demo:
    source: demo  # google/flan-t5-base, fetched and converted once
    # A worker takes requests only while it gets these right.
    known_answers:
      - state: I was charged twice for my order. Please give me my money back.
        question:
          type: noul
          instructions: Is the customer asking for a refund?
        expect: true
  smollm2:
    source: smollm2  # HuggingFaceTB/SmolLM2-135M-Instruct, a chat model, likewise
    load: on_demand

default: demo
