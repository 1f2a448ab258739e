"""The keywords that editors and notebooks see are the declared settings."""

import inspect
import typing

from typing_extensions import Unpack

from launcher.api import keywords
from launcher.planning.load import locating_names, schema
from launcher.settings.declaration import Pairs, schema_of
from launcher.settings.groups import SweepSettings
from launcher.settings.recommend import FROM_SWEEPS, RecommendSettings

ACCEPTED_FOR = {
    str: ["FilePath"],
    str | None: ["FilePath | None"],
    tuple[str, ...]: ["Strings", "Paths"],
    tuple[int, ...]: ["Integers"],
    Pairs: ["KeyValues"],
}
"""By declared type, the annotations that also cover the other forms in which a value may be given."""


def annotations_for(declared):
    """Return the source text of the annotations that suit a setting, the likeliest first."""
    written = inspect.formatannotation(declared.type).replace("NoneType", "None")
    if declared.alternatives:
        return [written.replace("str", "Strings")]
    if declared.is_list:
        return ACCEPTED_FOR[declared.type]
    if len(declared.choices) > 4 or declared.name in ("provider", "workload"):  # Too long, or open to additions.
        return ["str | None" if declared.default is None else "str"]
    return [written, *ACCEPTED_FOR.get(declared.type, [])]


def test_the_keywords_match_the_declarations():
    declarations = {**schema(), **schema_of([SweepSettings])}
    # Each class extends the one before, so the first that is wrong is the one to change.
    check_keywords("LocatingKeywords", set(locating_names()) - {"run"}, declarations)
    check_keywords("JobKeywords", set(schema()) - {"images"}, declarations)
    check_keywords("LaunchKeywords", set(schema()), declarations)
    check_keywords("SweepKeywords", set(declarations), declarations)
    own = schema_of([RecommendSettings])
    assert keywords.RecommendKeywords.__annotations__.keys() == {*schema(), *own, *FROM_SWEEPS, "config"}


def check_keywords(typed_dict, names, declarations):
    present = getattr(keywords, typed_dict).__annotations__
    namespace = {**vars(typing), **vars(keywords)}
    changes = [f"remove `{name}`" for name in present.keys() - names - {"config"}]
    for name in sorted(names):
        suitable = annotations_for(declarations[name])
        if present.get(name) not in [eval(text, namespace) for text in suitable]:
            changes.append(f"write `{name}: {suitable[0]}`")
    assert not changes, f"In {typed_dict} of launcher/api/keywords.py, {'; '.join(changes)}"


def test_the_signature_lists_the_keywords_and_the_call_is_unchanged():
    @keywords.show_keywords
    def function(first, **settings: Unpack[keywords.LaunchKeywords]):
        return settings

    parameters = inspect.signature(function).parameters
    assert (next(iter(parameters)), parameters["num_workers"].default, "settings" in parameters) == ("first", 1, False)
    assert function(1, num_worker=2) == {"num_worker": 2}
