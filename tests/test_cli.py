import subprocess
import sys
from pathlib import Path

import pytest


def decisiond(*arguments):
    command = [Path(sys.executable).with_name("decisiond"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def test_check_accepts_a_good_file_and_points_at_a_mistake(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("models:\n  d1:\n    source: LiquidAI/d1-3B-GGUF:Q8_0\n")
    assert decisiond("check", config).stdout == f"{config} is valid. Models: d1\n"
    config.write_text("models:\n  d1:\n    source: demo\n    contxt: 99\n")
    for result in decisiond("check", config), decisiond("serve", "--config", config):
        assert result.returncode == 1
        assert result.stderr.startswith(f"{config}:4:") and "'context'" in result.stderr


def test_pull_prints_where_each_model_is(d1_file):
    assert decisiond("pull", f"d1={d1_file}").stdout == f"d1: {d1_file}\n"


def test_an_open_address_needs_keys(d1_file):
    result = decisiond("serve", d1_file, "--host", "0.0.0.0")
    assert result.returncode == 1 and "DECISIOND_API_KEY" in result.stderr


@pytest.mark.parametrize(
    "arguments", [[], ["serve"], ["serve", "--demo", "x.gguf"], ["serve", "--demo", "--port", "x"]]
)
def test_a_wrong_command_line_gets_the_usage(arguments):
    result = decisiond(*arguments)
    assert result.returncode == 2 and result.stderr.startswith("usage: decisiond")
