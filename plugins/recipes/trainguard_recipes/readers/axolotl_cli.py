"""`axolotl train`, which starts axolotl.cli.train under the launcher that the user chose."""

from __future__ import annotations

import re
from collections.abc import Sequence

from trainguard.api import (
    Command,
    Flag,
    Launch,
    Setting,
    Unknown,
    Word,
    dest_of,
    error,
    has_hole,
    looks_like_flag,
    parse_flags,
    warning,
)
from trainguard_recipes.diagnostics import MISPLACED_ARGUMENT, NODES_APART, UNKNOWN_KEY
from trainguard_recipes.readers.axolotl import MODULE, OWN_OPTIONS, OWN_SWITCHES
from trainguard_recipes.readers.launcher_line import (
    accelerate_knows,
    split_at_flags,
    start,
    torchrun_knows,
    words_at,
)
from trainguard_recipes.readers.schema import Schema
from trainguard_recipes.releases import AXOLOTL_RELEASES

_LAUNCHERS = {"accelerate": "accelerate launch", "torchrun": "torchrun", "python": "python"}


def expand(command: Command, _: str, words: Sequence[Word], launch: Launch) -> Command | None:
    schema = Schema(launch, AXOLOTL_RELEASES, ["train"])
    end = next((i for i, word in enumerate(words) if word.text == "--"), len(words))
    parsed = parse_flags(words[:end], _click_options(schema, words[:end]))
    options, left = parsed.settings, set(map(id, (*parsed.unrecognized, *parsed.rest)))
    leftovers = [word for word in words[:end] if id(word) in left]
    launcher = _LAUNCHERS.get(str(options.entries.pop("launcher", Setting("", "accelerate")).raw))
    elsewhere = any(key in options for key in ("cloud", "sweep", "use_ray"))
    if elsewhere or parsed.malformed or options.gap or not (launcher and leftovers):
        return None
    path, *unknown = leftovers
    if looks_like_flag(path.text):
        return None
    overrides = [
        Word(f"--{key}={each.raw}", each.origin, each.varies, spelling=each.name)
        for key, each in options.entries.items()
    ]
    flags = [*_for_launcher(launch, schema, unknown, launcher), *words[end + 1 :]]
    if launcher == "python":
        flags = []
    elif launcher == "torchrun":
        flags += _rendezvous_defaults(launch, command, flags)
    return start(command, launcher, flags, MODULE, [path, *overrides])


def _click_options(schema: Schema, words: Sequence[Word]) -> dict[str, Flag]:
    """Each key is an option with dashes, and a boolean one is a switch."""
    switches = [key for key, facts in schema.facts.items() if facts.get("type") == "bool"]
    keys = [*schema.facts, *OWN_OPTIONS, "launcher", "cloud", "sweep"]
    options = {f"--{key.replace('_', '-')}": Flag(key) for key in keys}
    for key in (*switches, *OWN_SWITCHES):
        name = key.replace("_", "-")
        options |= {f"--{name}": Flag(key, 0), f"--no-{name}": Flag(key, 0, False)}
    for name in (word.flag_name for word in words):
        if nested := re.fullmatch(r"--(no-)?([a-z\d-]+)\.([a-z\d-]+)", name):
            key = f"{dest_of(nested[2])}__{dest_of(nested[3])}"
            options[name] = Flag(key, "?", not nested[1])
    return options


def _for_launcher(launch: Launch, schema: Schema, words: list[Word], launcher: str) -> list[Word]:
    """The command passes what it does not know to the launcher. Report what that refuses."""
    kept = []
    for flag, *values in split_at_flags(words):
        known = torchrun_knows(flag) if launcher == "torchrun" else accelerate_knows(launch, flag)
        if has_hole(flag.text) or (known and launcher != "python"):
            kept += [flag, *values]
            continue
        name, key = flag.flag_name, dest_of(flag.text)
        if schema.doubt:
            launch.unread.append(Unknown(f"{name} may or may not be accepted", schema.doubt.remedy))
            continue
        outcome = "it is ignored" if launcher == "python" else f"{launcher} gets it and fails"
        meant = key if key in schema.facts else schema.nearest(key, 0.8)
        fix = f"Write --{meant.replace('_', '-')}." if meant else f"Remove {name}."
        if not looks_like_flag(name):
            fix += " A switch takes no value: write --name or --no-name."
        message = f"axolotl train has no option {name}, so {outcome}."
        finding = (warning if launcher == "python" else error)(message, fix, flag.origin)
        launch.report(MISPLACED_ARGUMENT if key in schema.facts else UNKNOWN_KEY, finding)
    return kept


def _rendezvous_defaults(launch: Launch, command: Command, flags: list[Word]) -> list[Word]:
    """axolotl looks for these flags only as they are spelled with underscores."""

    def has(name: str) -> bool:
        return any(name in word.text for word in flags)

    if not has("--rdzv_endpoint"):
        return []
    given = parse_flags(flags, {"--nnodes": Flag("nnodes")}).settings
    nodes = given.entries.get("nnodes") or command.env.entries.get("PET_NNODES")
    several = nodes and nodes.known and not re.fullmatch(r"(1:)?1", str(nodes.raw))
    static = any(re.search(r"(^|=)static$", word.text) for word in flags)
    if nodes and several and not (has("--rdzv_id") or static or given.gap):
        message = (
            "With --rdzv_endpoint and no --rdzv_id, axolotl picks a random id on each node, so "
            f"the nodes that {nodes} asks for never find each other. The job hangs."
        )
        fix = "Give every node the same --rdzv_id, spelled with an underscore."
        launch.report(NODES_APART, error(message, fix, nodes))
    return [] if has("--rdzv_backend") else words_at(command.origin, "--rdzv_backend", "c10d")
