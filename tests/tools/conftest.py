from hardware.conftest import _no_settings_from_the_shell, dgx, pairs, pcie, trees
from launcher.conftest import patient

__all__ = ["_no_settings_from_the_shell", "dgx", "pairs", "patient", "pcie", "trees"]
