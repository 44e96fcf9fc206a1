"""Where an attempt's shims run, and the launch.json that tells them what to start."""

from dataclasses import replace

from campaign.base.disk import write_record
from campaign.node.launch_files import LaunchFile
from campaign.spec.binding import binding_misfit
from campaign.supervisor.agent_pool import AgentPool
from campaign.supervisor.attempt import AttemptSpec
from campaign.supervisor.launching import from_nodes_copy, node_command
from campaign.supervisor.shell_command import ShellCommand
from campaign_providers.launchers import Launch, Placement


class LaunchPlan:
    """One shim runs for each rank, for each node or for the whole command, as the stage's `launch` says."""

    def __init__(self, spec: AttemptSpec, agents: AgentPool) -> None:
        self._spec, self._agents = spec, agents
        self.attempt_id = f"{agents.token}-{spec.number}"
        self.hosts = self._shim_hosts()
        self.per_node = spec.stage.ranks_per_node if spec.stage.launch == "ranks" else 1
        self.shims = len(self.hosts) * self.per_node
        self.command = ShellCommand(spec.argv)
        self.file = spec.folder / "launch.json"
        self.stop_file = spec.folder / "stop"
        self.exits_folder = spec.folder / "exits"

    def _shim_hosts(self) -> tuple[str, ...]:
        """A script that launches its own ranks runs beside the supervisor, outside any job step."""
        spec, machine = self._spec, self._agents.machine
        if spec.stage.launch != "once":
            return spec.hosts
        return spec.hosts[:1] if machine.virtual or len(spec.hosts) == 1 else machine.hosts[:1]

    def write(self) -> list[Launch]:
        """Write the attempt's files, and return the commands that start its shims. Safe to call again."""
        spec, stage, machine = self._spec, self._spec.stage, self._agents.machine
        self.exits_folder.mkdir(parents=True, exist_ok=True)
        placement = machine.place(spec.hosts, self.per_node, spec.folder / "hostfile")
        once = stage.launch == "once"
        needs_no_launcher = once and (machine.virtual or self.hosts == machine.hosts[:1])
        contents: LaunchFile = {
            "argv": self.command.argv,
            "cwd": str(spec.cwd),
            "env": self._environment(placement),
            "hosts": list(self.hosts),
            "per_node": self.per_node,
            "launch": stage.launch,
            "starts_own_ranks": once and len(spec.hosts) * stage.ranks_per_node > 1,
            "rank_variables": [] if needs_no_launcher else list(machine.launcher.rank_variables),
            "warm": spec.ready["warm"],
            "pack": spec.ready["pack"],
            "mark": self.attempt_id,
            "next_lease": str(spec.next_lease),
            "exits": str(self.exits_folder),
        }
        if wrapper := self.command.wrapper():
            contents["wrapper"] = wrapper
        write_record(self.file, dict(contents), mode=0o600)
        argv = from_nodes_copy(node_command("shim", str(self.file)), spec.ready["pack"])
        if needs_no_launcher:
            return [Launch(argv, machine.env)]
        return machine.launcher.launches(self._bound(placement), argv, machine.env)

    def _bound(self, placement: Placement) -> Placement:
        """Ranks get the site's binding, if it fits. A command that runs once on a node gets all of it."""
        stage, site = self._spec.stage, self._spec.stage.site
        if stage.launch == "ranks" and not binding_misfit(stage):
            return replace(placement, cpu_bind=site.cpu_bind, extra_args=site.launcher_args)
        extra_args = site.launcher_args if self._agents.machine.launcher.filters_args else ()
        return replace(placement, extra_args=extra_args, all_cores=True, all_devices=stage.launch != "ranks")

    def _environment(self, placement: Placement) -> dict[str, str]:
        spec, stage, agents = self._spec, self._spec.stage, self._agents
        env = {
            "MASTER_ADDR": agents.address_of(spec.hosts[0]),
            "MASTER_PORT": str(agents.free_ports(spec.hosts[:1])[spec.hosts[0]]),
            "NNODES": str(len(spec.hosts)),
        }
        if stage.launch == "nodes":  # torchrun takes its options from these
            env |= {f"PET_{name}": value for name, value in env.items()}
            env["PET_NPROC_PER_NODE"] = str(stage.ranks_per_node)
        if stage.launch == "once" and (variable := stage.site.scheduler_plugin.hostfile_variable):
            env[variable] = str(placement.hostfile)
        return env | {
            **spec.env,
            "CAMPAIGN_HOSTFILE": str(placement.hostfile),
            "CAMPAIGN_STOP_FILE": str(self.stop_file),
            "CAMPAIGN_AGENT": agents.agent_prefix,
            "CAMPAIGN_AGENT_KEY": agents.rank_key,
        }
