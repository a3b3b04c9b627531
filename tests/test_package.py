"""Packages: they stand alone, they guard themselves, and writing one destroys nothing."""

import json
import shutil

import pytest
from commands import DENSE, burnish, python_without_burnish, write

from burnish import BurnishError
from burnish.package import writer

pytestmark = pytest.mark.triton
INTERPRET = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    arguments = ["optimize", write(folder / "dense.py", DENSE), "--target", "h100", "--dtype", "bf16"]
    done = burnish(*arguments, "-o", folder / "fast", BURNISH_HOME=str(folder / "home"))
    assert done.returncode == 0 and "Untimed" in done.stdout, done.stderr
    return folder, lambda output: burnish(*arguments, "-o", output, BURNISH_HOME=str(folder / "home"))


def test_a_package_runs_without_burnish_on_other_weights(made):
    code = """
        import warnings, torch, dense, fast
        torch.manual_seed(5)
        model = dense.Model(24).bfloat16().eval()
        quick, x = fast.apply(model), torch.randn(40, 24).bfloat16()
        with warnings.catch_warnings(record=True) as seen, torch.profiler.profile() as profile:
            warnings.simplefilter("always", fast.FallbackWarning)
            got = quick(x)
        assert not any("softmax" in event.name for event in profile.events()), "the kernels did not run"
        torch.testing.assert_close(got, model(x), atol=2e-3, rtol=3e-2)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            assert torch.equal(quick(x[:7]), model(x[:7])) and torch.equal(quick(x[:9]), model(x[:9]))
            dense.scale = 3.0
            assert torch.equal(fast.apply(model)(x), model(x))
        print(*(warning.message for warning in seen if warning.category is fast.FallbackWarning), sep="\\n")
        import fast.test_package as own
        own.test_matches_the_original_with_other_weights()
    """
    shape, constant = python_without_burnish(code, made[0], **INTERPRET).splitlines()
    assert "[7, 24]" in shape and "scale in model is 3.0" in constant


def test_the_manifest(made):
    manifest = json.loads((made[0] / "fast/manifest.json").read_text())
    assert manifest["machine"]["target"] == "NVIDIA H100" and manifest["timed"] is False
    assert manifest["interface"]["inputs"] == {"x": "bfloat16[40, 24]"}
    assert 0 < manifest["errors"]["ours"] < 2 * manifest["errors"]["reference"]
    assert "\n\n| region " in (made[0] / "fast/report.md").read_text()
    assert {"plan.py", "region_0.py", "report.md", "test_package.py"} <= manifest["files"].keys()


def test_writing_again_keeps_what_the_user_added(made, tmp_path):
    folder = shutil.copytree(made[0] / "fast", tmp_path / "fast")
    (folder / "notes.txt").write_text("mine")
    assert made[1](folder).returncode == 0
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "region_0.py").write_text("# edited")
    refused = made[1](folder)
    assert refused.returncode == 2 and "region_0.py has changed" in refused.stderr
    assert (folder / "region_0.py").read_text() == "# edited"


@pytest.mark.parametrize(
    "files",
    [{"plan.py": "mine"}, {"manifest.json": '{"name": "my extension", "files": {}}'}, {"manifest.json": "[]"}],
    ids=str,
)
def test_a_folder_of_someone_elses_is_refused(tmp_path, files):
    for name, text in files.items():
        write(tmp_path / "out" / name, text)
    with pytest.raises(BurnishError, match="did not write"):
        writer.replaceable_files(tmp_path / "out")


def test_a_manifest_cannot_name_files_outside_its_folder(made, tmp_path):
    folder = shutil.copytree(made[0] / "fast", tmp_path / "fast")
    shutil.copy(folder / "plan.py", tmp_path / "outside.py")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["../outside.py"] = manifest["files"]["plan.py"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(BurnishError, match=r"outside\.py"):
        writer.replaceable_files(folder)


def test_a_file_is_not_a_folder(tmp_path):
    with pytest.raises(BurnishError, match="not a folder"):
        writer.replaceable_files(write(tmp_path / "file", "text") / "fast")


def test_it_says_when_a_library_differs_and_can_be_turned_off(made):
    code = """
        import os, warnings, dense, fast
        model = dense.Model(24).bfloat16()
        assert fast.differences() == []
        fast.manifest["machine"]["torch"] = "2.1.0"
        with warnings.catch_warnings(record=True) as seen:
            fast.apply(model)
        print(seen[0].message)
        try:
            fast.apply(model, strict=True)
        except fast.FallbackError as error:
            print(error)
        os.environ["BURNISH_DISABLE"] = "1"
        assert type(fast.apply(model, strict=True)) is dense.Model
    """
    warning, error = python_without_burnish(code, made[0], **INTERPRET).splitlines()
    assert warning == error and "not 2.1.0" in warning
