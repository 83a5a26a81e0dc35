"""The launchers, with stand-ins for gcloud, srun and moe."""

import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
FAKES = {
    "gcloud": 'last=${!#}; exec bash -c "${last#--command=}"',  # As ssh would, on one host.
    "srun": '[ "$SRUN_CPUS_PER_TASK" = 12 ] && exec "$@"',
    "my moe": r'printf "%s\0" "$@"; exit 7',
}
ARGUMENTS = ["--set", "model.layers=(local[window=4],moe)*3", 'it\'s "$HOME" `id`;\nné', "", "~"]


@pytest.mark.parametrize("command", [["launch_slurm"], ["launch_tpu_pod", "pod", "zone"]])
def test_arguments_and_the_exit_code_pass_through_unchanged(tmp_path, command):
    for name, body in FAKES.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    result = subprocess.run(
        [SCRIPTS / command[0], *command[1:], *ARGUMENTS],
        env={"SLURM_CPUS_PER_TASK": "12"}
        | {"PATH": f"{tmp_path}:/usr/bin:/bin", "MOE": str(tmp_path / "my moe")},
        capture_output=True,
    )
    assert result.stdout.decode().split("\0")[:-1] == ["train", "--coordinator", "auto", *ARGUMENTS]
    assert result.returncode == 7
