# The public API. `__init__.py` reads this file, and loads each name when it is first used.

from .batches import fake_batches as fake_batches
from .contract import check_operator as check_operator
from .learner import FakeLearner as FakeLearner
from .losses.check import check_loss as check_loss
from .orders import explore as explore
from .orders import run_plan as run_plan
from .probe_check import check_probe as check_probe
from .probes import PROBES as PROBES
from .workers import FakeWorkers as FakeWorkers
