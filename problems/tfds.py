"""Problems from TensorFlow Datasets. --data is its data folder. docs/tfds.md is the manual."""

import functools
from pathlib import Path
from typing import Annotated, Any, Literal

from moe_transformer import Affects, Experiment, Section, UserError, name_in, register
from moe_transformer.data import ExampleProblem, Image, Label, Source, Text, locate

from ._tfds_builders import prepared_builder
from ._tfds_examples import Modality, Records, choose_splits, modality_of


@register.section("tfds")
class TfdsConfig(Section):
    """`download` is for every TFDS problem, and the rest for the problem `tfds` only."""

    download: Annotated[bool | None, Affects.METHOD] = None
    """Whether to download and prepare a missing data set. By default only the small built-ins."""
    name: str | None = None
    """The data set, as `name`, `name/config` or `name/config:version`."""
    inputs: str | None = None
    """The key of the feature that the model is given, if any. `a/b` is a nested one."""
    targets: str = "text"
    """The key of the feature that the model predicts."""
    splits: dict[Literal["train", "validation", "test"], str] = {}  # noqa: RUF012
    """TFDS splits or slices to use instead of those with the same names."""
    metrics: tuple[Annotated[str, name_in(register.metric)], ...] = ()
    """Registered metrics of the decoded outputs, such as `bleu`."""


class TfdsProblem(ExampleProblem):
    """It states its modalities, so that a model can be sized before anything is downloaded."""

    sections = (TfdsConfig,)
    dataset: str
    keys: tuple[str | None, str] = (None, "text")
    """The features that are the input and the target."""
    inputs: Modality | None = None
    is_small = False
    """Whether it may be downloaded unasked."""

    @property
    def name(self) -> str:
        return self.dataset

    def splits(self) -> tuple[str, ...]:
        return tuple(self._splits)

    def files_read(self) -> list[Path]:
        return sorted(locate(self._builder.data_dir).glob("*.array_record*"), key=str)

    def examples(self, split: str) -> Source:
        fields = tuple(zip(self.keys, (self.inputs, self.targets), strict=True))
        for key, modality in fields:
            if key and (stored := modality_of(self._builder.info, key)) != modality:
                raise UserError(
                    f"the feature {key} in {self._builder.data_dir} is {stored}, not {modality}. "
                    "Read it with --problem tfds, or prepare it again in another --data folder."
                )
        return Records(self._builder, self._splits[split], fields)

    @functools.cached_property
    def _builder(self) -> Any:
        download = self.config[TfdsConfig].download
        may_download = self.is_small if download is None else download
        return prepared_builder(self.dataset, self.path, may_download)

    @functools.cached_property
    def _splits(self) -> dict[str, str]:
        return choose_splits(self._builder.info, self._chosen_splits())

    def _chosen_splits(self) -> dict[Any, str]:
        return {}


@register.problem
class Tfds(TfdsProblem):
    """Any TFDS data set, by tfds.name, with the features tfds.inputs and tfds.targets."""

    def __init__(self, config: Experiment, path: Path | None = None) -> None:
        super().__init__(config, path)
        settings = config[TfdsConfig]
        if not settings.name:
            raise UserError(
                "the problem tfds needs a data set and its features, as in --set "
                "tfds.name=imdb_reviews --set tfds.inputs=text --set tfds.targets=label."
            )
        self.dataset, self.metrics = settings.name, settings.metrics
        self.keys = settings.inputs or None, settings.targets
        self.inputs = modality_of(self._builder.info, settings.inputs) if settings.inputs else None
        self.targets = modality_of(self._builder.info, settings.targets)

    def _chosen_splits(self) -> dict[Any, str]:
        return self.config[TfdsConfig].splits


@register.problem
class Lm1b(TfdsProblem):
    """The One Billion Word benchmark, from TFDS. A sentence is a document."""

    dataset = "lm1b"


@register.problem
class C4(TfdsProblem):
    """English C4, from TFDS. A web page is a document."""

    dataset = "c4/en"


@register.problem
class TinyShakespeare(TfdsProblem):
    """1 MB of Shakespeare, from TFDS."""

    dataset, is_small = "tiny_shakespeare", True


@register.problem
class WmtEnde(TfdsProblem):
    """WMT 2014 English to German, from TFDS."""

    dataset, keys = "wmt14_translate/de-en", ("en", "de")
    inputs, metrics = Text(), ("bleu",)


@register.problem
class Mnist(TfdsProblem):
    """Classifies MNIST digits, from TFDS."""

    dataset, keys, is_small = "mnist", ("image", "label"), True
    inputs: Modality = Image((28, 28, 1))
    targets: Modality = Label(tuple("0123456789"))


@register.problem
class FashionMnist(Mnist):
    """Classifies Fashion-MNIST images, from TFDS."""

    dataset = "fashion_mnist"
    targets: Modality = Label(
        (
            *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
            *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        )
    )


@register.problem
class Cifar10(TfdsProblem):
    """Classifies CIFAR-10 images, from TFDS."""

    dataset, keys, is_small = "cifar10", ("image", "label"), True
    inputs: Modality = Image((32, 32, 3))
    targets: Modality = Label(
        ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
    )


@register.problem
class MnistGeneration(Mnist):
    """Generates MNIST digits of a given class, from TFDS."""

    keys, inputs, targets = ("label", "image"), Mnist.targets, Mnist.inputs


@register.problem
class FashionMnistGeneration(FashionMnist):
    """Generates Fashion-MNIST images of a given class, from TFDS."""

    keys, inputs, targets = ("label", "image"), FashionMnist.targets, FashionMnist.inputs


@register.problem
class Cifar10Generation(Cifar10):
    """Generates CIFAR-10 images of a given class, from TFDS."""

    keys, inputs, targets = ("label", "image"), Cifar10.targets, Cifar10.inputs
