"""What a script has done so far that matters to the variables, and what is known of libraries."""

from dataclasses import dataclass, field, replace

from cpudoctor.core.variables.spelling import meant
from cpudoctor.core.variables.table import NUMPY, OPERATION, START, TORCH, VARIABLES
from cpudoctor.model.snapshot import Assignment, HalfUse, Missed, Place


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


IMPORT_TORCH = _names(
    """torch torchvision torchaudio torchtext torchdata torchmetrics torchinfo torchao torchtune
    torch_geometric torch_npu torch_mlu torch_musa torch_gcu functorch lightning pytorch_lightning
    lightning_fabric ignite fastai transformers sentence_transformers accelerate diffusers peft
    timm ultralytics kornia monai gpytorch botorch pyro skorch stable_baselines3 whisper open_clip
    clip flair stanza speechbrain easyocr detectron2 deepspeed fairseq bitsandbytes zentorch vllm
    intel_extension_for_pytorch segmentation_models_pytorch safetensors.torch
    albumentations.pytorch einops.layers.torch"""
)
IMPORT_NUMPY = _names(
    """numpy scipy pandas sklearn skimage matplotlib seaborn cv2 numba h5py xarray statsmodels
    xgboost lightgbm tensorflow keras jax datasets librosa soundfile imageio albumentations faiss
    gensim spacy gym gymnasium numexpr"""
)
# Calls that surely run a kernel.
_OPERATIONS = _names(
    """torch.rand torch.randn torch.randint torch.randperm torch.ones torch.full torch.mm torch.bmm
    torch.matmul torch.einsum torch.nn.Linear torch.nn.Conv1d torch.nn.Conv2d torch.nn.Conv3d
    torch.nn.LSTM torch.nn.GRU torch.nn.Embedding torch.nn.functional.conv2d
    torch.nn.functional.linear"""
)
_NEW_PROCESS = (
    "subprocess.",
    "os.system",
    "os.popen",
    "os.spawn",
    "os.posix_spawn",
    "torch.multiprocessing.spawn",
)


@dataclass
class Progress:
    """The part that differs between the branches of an `if`."""

    passed: dict[str, Missed] = field(default_factory=dict)
    # The variables that were set in time, with the value where it is a literal.
    in_time: dict[str, str | None] = field(default_factory=dict)
    modules: set[object] = field(default_factory=set)

    def copy(self) -> "Progress":
        return Progress(dict(self.passed), dict(self.in_time), set(self.modules))

    def absorb(self, other: "Progress", instead: bool = True) -> None:
        """Adds what another path did: instead of this one, or else after it."""
        self.passed = {**other.passed, **self.passed}
        both = dict(self.in_time.items() & other.in_time.items())
        self.in_time = both if instead else {**other.in_time, **self.in_time}
        self.modules |= other.modules


class Effects:
    def __init__(self) -> None:
        self.progress = Progress()
        self.assignments: dict[tuple[str, str], Assignment] = {}
        self.half_uses: dict[str, HalfUse] = {}

    def imported(self, module: str, place: Place) -> None:
        parts = module.split(".")
        parents = {".".join(parts[:n]) for n in range(1, len(parts) + 1)}
        deadlines = (
            [NUMPY, TORCH] if parents & IMPORT_TORCH else [NUMPY] * (parts[0] in IMPORT_NUMPY)
        )
        for deadline in deadlines:
            by = None if parts[0] == deadline else parts[0]
            self.progress.passed.setdefault(deadline, Missed(deadline, place, by))

    def called(self, function: str, place: Place) -> None:
        if function in _OPERATIONS:
            self.progress.passed.setdefault(OPERATION, Missed(OPERATION, place))
        elif function.startswith("os.exec"):
            # The script starts itself again, and then all that it has set is in time.
            self.assignments = {k: replace(a, missed=()) for k, a in self.assignments.items()}
        elif function.startswith(_NEW_PROCESS):
            self.assignments = {k: replace(a, inherited=True) for k, a in self.assignments.items()}

    def assigned(self, name: str, value: str | None, place: Place, only_if_unset: bool) -> None:
        row, progress = VARIABLES.get(name), self.progress
        if row is None and not meant(name):
            return
        unchanged = value is not None and progress.in_time.get(name) == value
        if unchanged or (only_if_unset and name in progress.in_time):
            return
        missed = tuple(
            Missed(START) if deadline == START else progress.passed[deadline]
            for deadline in (row.deadlines if row else ())
            if deadline == START or deadline in progress.passed
        )
        if not missed:
            progress.in_time[name] = value
        earlier = self.assignments.get((name, place.at))
        if earlier is None or len(missed) > len(earlier.missed):
            self.assignments[name, place.at] = Assignment(name, place, missed)
