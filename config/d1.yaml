# Liquid's d1-3B on two GPUs. Its licence allows commercial use only below USD 10M of annual revenue.
models:
  d1:
    source: LiquidAI/d1-3B-GGUF:Q8_0  # add `revision:` with a commit to pin the file
    devices: [0, 1]                   # one worker each
    context: 16384                    # most tokens in one prompt
    cache_tokens: 65536               # room for the states that stay warm between requests
