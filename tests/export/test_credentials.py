import pytest

from tests.helpers import cli

TOKEN = "ghp_0123456789abcdef"


@pytest.mark.parametrize("kind", ["kubernetes", "tekton"])
def test_a_credential_in_a_setup_file_is_refused_and_a_variable_is_not(kind, tmp_path):
    setup = tmp_path / "setup.sh"
    export = ["export", kind, "--image=busybox", "--command=true", f"--setup={setup}"]
    setup.write_text(f"git clone https://me:{TOKEN}@example.com/r.git\n")
    refused = cli(*export)
    assert (refused.returncode, refused.stdout, TOKEN in refused.stderr) == (2, "", False)
    assert "write $NAME in its place" in refused.stderr
    setup.write_text("git clone https://me:$TOKEN@example.com/r.git\n")
    done = cli(*export, f"--env=TOKEN={TOKEN}")
    assert (done.returncode, "$TOKEN" in done.stdout, TOKEN in done.stdout + done.stderr) == (0, True, False)
