"""What the processes of `tests.processes` have imported and loaded before they are forked."""

import gc
from importlib import import_module

from detox.data.privacy.secrets import without_secrets
from detox.data.text import languages
from tests import shortcuts, tiny

_MODULES = (
    "detox.cli.app",
    "detox.jobs.evaluate",
    "detox.jobs.run",
    "detox.jobs.smoke",
    "detox.reporting.page",
    "matplotlib.backends.backend_svg",
    "tests.scale.worker",
    "torch.distributed.fsdp",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.t5.modeling_t5",
)

for name in _MODULES:
    import_module(name)
# The first use of each of these loads a model or compiles many patterns.
languages._identifier()
without_secrets("A first call.")

tiny.use_stand_in()
shortcuts.install()
gc.freeze()
