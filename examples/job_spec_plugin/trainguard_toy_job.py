"""Teaches trainguard a made-up job spec, whose scheduler runs `script` on every machine.

The plugin only describes the job. The shell reader and all existing rules do the rest.
"""

from trainguard.hookspecs import hookimpl


@hookimpl
def trainguard_read_input(document, context):
    if not document.text.startswith("toy_job:"):
        return None
    from trainguard.api import Job, NodeCommand, Placement, Scheduler, Setting, load_config

    spec = load_config(document, "yaml")
    # Each of these settings keeps its own key and line, and findings show them.
    keys = spec.settings()
    machines = keys.setting("machines", 1).convert(int)

    def machine(index):
        values = {"MACHINE": index, "MACHINES": machines.value, "LEADER": "machine-0"}
        env = {name: Setting(name, str(value), machines.origin) for name, value in values.items()}
        return NodeCommand(spec.document("script"), env)

    placement = Placement(
        spawner="the toy scheduler",
        allocated_nodes=machines,
        nodes=machines,
        gpus_per_node=keys.setting("cards", 1).convert(int),
        scheduler=Scheduler("$MACHINE", "$LEADER", on_each_node="{}", starts_all_nodes=True),
    )
    context.read_job(Job(machine(0), placement, last=machine(machines.value - 1)))
    return True
