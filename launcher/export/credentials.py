"""An export holds no secret. Since a masked command could not run, one that would hold a secret is refused."""

from launcher.errors import SettingsError
from launcher.settings.declaration import names_in
from launcher.settings.groups import Settings, TaskSettings
from launcher.settings.masking import names_with_secrets
from launcher.workloads.registry import WORKLOADS


def refuse_credentials(settings: Settings) -> None:
    """Raise if the manifests would hold a credential in a URL or a value of `env`. Scripts must have been read."""
    exported = (*names_in(TaskSettings, *WORKLOADS[settings.job.workload].settings), "setup", "activate")
    values = {name: value for name, value in settings.values().items() if name in exported}
    if names := names_with_secrets(values, settings.job.env):
        raise SettingsError(
            f"The export would show a credential in a URL, or a value of --env, in {' and '.join(names)}.\n"
            "Give it as --env=NAME=VALUE, and write $NAME in its place, inside single quotes: "
            "--setup='git clone https://$TOKEN@HOST/REPOSITORY'. The pods then read it from a Secret."
        )
