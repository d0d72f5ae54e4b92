# Every key of format version 1 that can stand beside the others.
model: models/llama
backend: cpu
backend_options: {sanitize: false}
dtype: float64
load_format: auto
max_model_len: 48
max_num_seqs: 4
max_num_batched_tokens: 32
block_size: 8
num_blocks: 20
memory_utilization: 5e-1
enable_prefix_caching: yes
speculative_config:
  method: eagle3
  model: head
  num_speculative_tokens: 2
  rope_theta: 1e10
  norm_output: false
  feature_layers: [2, 3]
  prompt_lookup_min:
  prompt_lookup_max:
graph_config:
  mode: full
  capture_sizes: [3, 12]
  max_capture_size: 16
exact: false
tensor_parallel_size: 1
