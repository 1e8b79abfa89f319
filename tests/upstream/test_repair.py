import torch

from tests.support import run_script


def test_the_import_is_quiet_and_supplies_what_torch_has_removed(tmp_path):
    source = """
        import sys, warnings
        import torch.utils.data.datapipes.iter as pipes

        vars(pipes).pop("RoutedDecoder", None)
        pipes.IterableWrapper.functions.pop("routed_decode", None)
        warnings.simplefilter("error")
        import safeloader
        import torchdata.dataloader2
        from torchdata.datapipes.iter import IterableWrapper, RoutedDecoder

        for use in RoutedDecoder, lambda pipe: pipe.routed_decode():
            try:
                use(IterableWrapper([]))
            except NotImplementedError as error:
                print(error)
    """
    result = run_script(tmp_path, source)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count(f"torch {torch.__version__} has removed RoutedDecoder") == 2


def test_a_torchdata_without_dataloader2_gets_the_command_that_mends_it(tmp_path):
    (tmp_path / "torchdata-0.11.0.dist-info").mkdir()
    (tmp_path / "torchdata-0.11.0.dist-info" / "METADATA").write_text("Name: torchdata\nVersion: 0.11.0\n")
    last_line = run_script(tmp_path, "import safeloader").stderr.splitlines()[-1]
    assert "0.11.0 is installed" in last_line
    assert 'pip install "torchdata>=0.7.1,<0.10"' in last_line
