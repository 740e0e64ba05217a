"""What to collect. The settings for hardware counters are checked and written to profiler_info.json, and no more."""

from torch_npu.profiler import _settings


class ProfilerLevel:
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics:
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType:
    Db = "db"
    Text = "text"


class HostSystem:
    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


def _values(constants: type) -> set[str]:
    return {value for name, value in vars(constants).items() if not name.startswith("_")}


def supported_profiler_level() -> set[str]:
    return _values(ProfilerLevel)


def supported_ai_core_metrics() -> set[str]:
    return _values(AiCMetrics)


def supported_export_type() -> set[str]:
    return _values(ExportType)


def _export_types(export_type: str | list | None) -> list[str]:
    listed = [export_type] if isinstance(export_type, str) else export_type
    return _settings.names("export_type", listed, supported_export_type(), (ExportType.Text,))


class _ExperimentalConfig:
    def __init__(
        self,
        profiler_level: str = ProfilerLevel.Level0,
        aic_metrics: str = AiCMetrics.PipeUtilization,
        l2_cache: bool = False,
        msprof_tx: bool = False,
        mstx: bool = False,
        data_simplification: bool = True,
        record_op_args: bool = False,
        op_attr: bool = False,
        gc_detect_threshold: float | None = None,
        export_type: str | list = ExportType.Text,
        host_sys: list | None = None,
        mstx_domain_include: list | None = None,
        mstx_domain_exclude: list | None = None,
        sys_io: bool = False,
        sys_interconnection: bool = False,
    ) -> None:
        self._profiler_level = _settings.choice("profiler_level", profiler_level, supported_profiler_level(), "Level0")
        self._aic_metrics = _settings.choice("aic_metrics", aic_metrics, _values(AiCMetrics), AiCMetrics.AiCoreNone)
        self._l2_cache = _settings.switch("l2_cache", l2_cache)
        self._data_simplification = _settings.switch("data_simplification", data_simplification, True)
        self._op_attr = _settings.switch("op_attr", op_attr)
        self._host_sys = _settings.names("host_sys", host_sys, _values(HostSystem))
        self._sys_io = _settings.switch("sys_io", sys_io)
        self._sys_interconnection = _settings.switch("sys_interconnection", sys_interconnection)
        self._mstx_domain_include = _settings.names("mstx_domain_include", mstx_domain_include)
        self._mstx_domain_exclude = _settings.names("mstx_domain_exclude", mstx_domain_exclude)
        self.record_op_args = _settings.switch("record_op_args", record_op_args)
        self.tx_enabled = _settings.switch("mstx", mstx) | _settings.switch("msprof_tx", msprof_tx)
        self.export_type = _export_types(export_type)
        valid = gc_detect_threshold is None or (
            isinstance(gc_detect_threshold, (int, float)) and gc_detect_threshold >= 0
        )
        self.gc_detect_threshold = _settings.setting(
            "gc_detect_threshold", gc_detect_threshold, valid, "milliseconds from 0", None
        )

    @property
    def with_gc(self) -> bool:
        return self.gc_detect_threshold is not None

    def _collects(self, domain: str) -> bool:
        included = self._mstx_domain_include
        return self.tx_enabled and (domain in included if included else domain not in self._mstx_domain_exclude)
