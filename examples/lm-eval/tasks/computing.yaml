# An lm-eval task. The questions are model-written, and too few to measure anything.
task: computing
dataset_path: json
dataset_kwargs:
  data_files: {test: tasks/computing.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: "{{start}}"
doc_to_choice: endings
doc_to_target: answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
