"""Writes a local task of each of the harness's request types."""

import json

import yaml

NAMES = "choose", "roll", "finish"


def write_tasks(folder, sentences):
    """A document asks for the last words of a sentence."""
    starts, ends = zip(
        *((" ".join(s.split()[:-3]), " ".join(s.split()[-3:])) for s in sentences), strict=True
    )
    folder.mkdir(parents=True)
    with (folder / "rows.jsonl").open("w") as file:
        for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
            choices = [ends[(i + n - i % 4) % len(ends)] for n in range(4)]
            row = {"start": start, "end": end, "choices": choices, "label": i % 4}
            print(json.dumps(row | {"text": " ".join((sentences * 2)[i : i + 4])}), file=file)
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    tasks = [
        {"output_type": "multiple_choice", "doc_to_text": "start", "doc_to_target": "label"}
        | {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
        | {"num_fewshot": 0, "metric_list": [{"metric": "bits_per_byte"}]},
        {"output_type": "generate_until", "doc_to_text": "start", "doc_to_target": "end"}
        | {"generation_kwargs": {"until": ["."], "max_gen_toks": 12, "do_sample": False}}
        | {"metric_list": [{"metric": "exact_match"}]},
    ]
    for name, task in zip(NAMES, tasks, strict=True):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name} | common | task))
    return folder
