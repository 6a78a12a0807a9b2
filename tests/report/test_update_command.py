from pathlib import Path

from dirl.report.update_command import UpdateCommand


def test_the_output_directory_is_the_next_unused_version():
    for name in ("run_2024", "run_2024_v2", "run_2024_v3"):
        Path(name).mkdir()
    for name in ("run_2024", "run_2024_v3"):
        assert UpdateCommand(Path(name), Path("a.csv")).choose_output_directory() == Path("run_2024_v4")


def test_several_targets_need_the_python_call():
    command = UpdateCommand(Path("run"), Path("it's.csv"), ["a", "b"], ["data.skip_bad=true"])
    assert command.requires_python
    assert command.format_python_call() == (
        """dirl.update_run('run', labels="it's.csv", target=['a', 'b'], overrides=['data.skip_bad=true'], """
        "out='run_v2')"
    )
