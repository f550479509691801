"""All the checks that one host can make alone."""

from collections import defaultdict
from pathlib import Path

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.discovery import survey
from elastic_comm.hardware.rdma_ports import list_ports
from elastic_comm.hardware.sysfs import SYSFS, text_at
from elastic_comm.tools.doctor import devices, nccl, network, ports, rdma, software
from elastic_comm.tools.doctor.findings import Finding, problem


class HostCheck:
    """Made before a job loads the links, so that `findings` can tell which errors are new."""

    def __init__(self, config: Config, sysfs: Path = SYSFS) -> None:
        self._config, self._sysfs = config, sysfs
        self._errors_before = ports.count_errors(sysfs)
        self._survey = survey(sysfs)
        probes = network.probe_ports(config.controller.split(",") if config.controller else ())
        routed = next((each.own_address for each in probes if each.own_address), None)
        # Before this process takes a port of the range for itself.
        self.prerequisites = [
            *network.check_controller(probes),
            *network.check_interface(config, self._survey.machine, routed),
        ]
        self.versions = software.installed_versions() | self._device_versions()
        self.versions |= nccl.loaded_version(config)

    def findings(self) -> list[Finding]:
        found = [*self.prerequisites, *devices.check_gpus(self._survey, self._sysfs)]
        try:
            allowed = ports.allowed_ports(self._config, self._sysfs)
        except ConfigError as error:
            allowed = []
            found.append(problem("ports", str(error), "Correct that setting, or remove it."))
        else:
            found += ports.check_ports(allowed, self._sysfs, self._errors_before)
        active = {port.device for port in allowed if port.active}
        return [
            *found,
            *rdma.check_devices(self._config, allowed),
            *devices.check_nearness(self._survey.machine, active),
            *ports.check_locked_memory(allowed),
            *nccl.check_nccl(self._config),
            *software.check_versions(self.versions),
            *software.check_debugging(self._config),
        ]

    def _device_versions(self) -> dict[str, str]:
        firmware = defaultdict(set)
        for folder in {port.path.parents[1] for port in list_ports(self._sysfs)}:
            if version := text_at(folder / "fw_ver"):
                firmware[f"{text_at(folder / 'hca_type') or 'NIC'} firmware"].add(version)
        found = {name: " and ".join(sorted(each)) for name, each in sorted(firmware.items())}
        return found | ({"NVIDIA driver": self._survey.driver} if self._survey.driver else {})
