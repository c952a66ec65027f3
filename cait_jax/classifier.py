"""A model ready for use: weights, preprocessing and class names together."""

import dataclasses
import itertools
import logging
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from cait_jax import inference, storage
from cait_jax.data import ImageSource, Preprocessing, check_broken, crop_images, find_images
from cait_jax.errors import CaitError, require, require_choice
from cait_jax.model import inspection
from cait_jax.model.config import RUNTIME_SETTINGS, VARIANTS, ModelConfig
from cait_jax.model.cost import attention_implementation, inference_batch_size
from cait_jax.model.folding import fast_forward, fast_params, fold_gammas
from cait_jax.model.parameters import Params, count_params, init_params
from cait_jax.weights import adaptation, card, native, stablehlo, timm_folder
from cait_jax.weights.locate import read_weights

_log = logging.getLogger(__name__)

Images = Float[Array | np.ndarray, "batch size size 3"]


class Prediction(NamedTuple):
    name: str
    probability: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Made by `create`, `load` and `train`. It is a pytree whose leaves are its `params`."""

    config: ModelConfig
    params: Params
    class_names: tuple[str, ...]
    preprocessing: Preprocessing
    provenance: native.Provenance | None = None

    def __call__(self, images: Images) -> Float[Array, "batch classes"]:
        """Logits, from normalised images such as `preprocess` gives."""
        return self._run(_logits, images)

    def features(self, images: Images) -> Float[Array, "batch width"]:
        """What the head sees: the class token after the last norm."""
        return self._run(_features, images)

    def attention_maps(self, images: Images) -> Float[Array, "batch layers heads rows columns"]:
        """The class token's weight on each patch. The rest of 1 is its weight on itself."""
        return self._run(inspection.class_attention, images)

    def diagnostics(self, images: Images) -> dict[str, Float[np.ndarray, "blocks 2"]]:
        """For each block's attention and MLP: γ's statistics, and the mean `branch_ratio`."""
        ratios = self._run(inspection.branch_ratios, images).mean(axis=0)
        statistics = inspection.gamma_statistics(self.config, self.params)
        return jax.device_get(statistics | {"branch_ratio": ratios})

    def crop(self, image: ImageSource) -> np.ndarray:
        """The upright uint8 square of `image` that the model sees."""
        return self._upright.crop(image)

    def preprocess(self, image: ImageSource) -> Float[np.ndarray, "size size 3"]:
        """From a path, a PIL image or a uint8 array to the model's input."""
        return self.preprocessing.normalize(self.crop(image))

    def predict(
        self, images: ImageSource | Iterable[ImageSource], top_k: int = 5
    ) -> list[Prediction] | list[list[Prediction]]:
        """The likeliest classes of one image; or a list of them, for many images or a folder."""
        if isinstance(images, str | os.PathLike) and os.path.isdir(images):
            images = find_images([images])
        single = isinstance(images, str | os.PathLike | bytes | Image.Image)
        single |= hasattr(images, "ndim") and images.ndim < 4
        results = []
        for _, result in self.predict_each([images] if single else images, top_k):  # type: ignore[list-item, arg-type]
            if isinstance(result, CaitError):
                if single:
                    raise result
                _log.warning("%s Its list of predictions is empty.", result)
                result = []
            results.append(result)
        check_broken(sum(not result for result in results), len(results))
        return results[0] if single else results

    def predict_each(
        self, images: Iterable[ImageSource], top_k: int = 5
    ) -> Iterator[tuple[ImageSource, list[Prediction] | CaitError]]:
        """Streams each image with its predictions, or with the reason that it cannot be used."""
        require(top_k >= 1, f"top_k is {top_k}; it must be at least 1.")
        crops = crop_images(images, self._upright)
        while batch := list(itertools.islice(crops, max(inference_batch_size(self.config), 64))):
            good = [crop for _, crop in batch if not isinstance(crop, CaitError)]
            logits = self(self.preprocessing.normalize(np.stack(good))) if good else ()
            rows = iter(np.asarray(logits))
            for image, crop in batch:
                yield (
                    image,
                    crop if isinstance(crop, CaitError) else self.likeliest(next(rows), top_k),
                )

    def adapt(
        self,
        *,
        image_size: int | None = None,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
    ) -> "Classifier":
        """A copy for another resolution, or with a fresh head if the classes differ."""
        weights = self.weights
        if class_names is None and num_classes not in (None, self.config.num_classes):
            class_names = native.numbered_classes(num_classes or 0)
        if class_names is not None:
            require(
                num_classes in (None, len(class_names)),
                f"num_classes is {num_classes}, but there are {len(class_names)} class_names.",
            )
            weights = adaptation.with_classes(weights, tuple(class_names))
        if image_size is not None:
            weights = adaptation.with_image_size(weights, image_size)
        return from_weights(weights)

    def replace(self, **changes: Any) -> "Classifier":
        """A copy with other fields, such as `params`."""
        return dataclasses.replace(self, **changes)

    def save(self, path: storage.PathLike) -> None:
        native.save(self.weights, storage.absolute(path))

    def export_timm(self, path: storage.PathLike) -> None:
        """Writes a folder for `timm.create_model("local-dir:PATH", pretrained=True)`."""
        timm_folder.save(self.weights, storage.absolute(path))

    def export_stablehlo(self, path: storage.PathLike) -> None:
        """Writes a file for `jax.export.deserialize`, and `PATH.json` with classes and crop."""
        stablehlo.save(self.weights, storage.absolute(path))

    @property
    def weights(self) -> native.Weights:
        return native.Weights(*(getattr(self, name) for name in native.Weights._fields))

    def __repr__(self) -> str:
        return (
            f"Classifier({self.config.summary()}; {count_params(self.params):,} parameters; "
            f"{self.config.num_classes} classes)"
        )

    def _repr_html_(self) -> str:
        return card.html_card(self.weights)

    @property
    def _upright(self) -> Preprocessing:
        """Ignoring EXIF is a convention of ImageNet's scores, not one for people's photos."""
        return dataclasses.replace(self.preprocessing, exif=True)

    def _run(self, readout: inference.Readout, images: Images) -> Array:
        size = self.config.image_size
        images = images if isinstance(images, jax.Array) else np.asarray(images)
        require(
            images.shape[1:] == (size, size, 3)
            and len(images)
            and jnp.issubdtype(images.dtype, jnp.floating),
            f"Expected normalised float images of shape (batch, {size}, {size}, 3), not "
            f"{images.dtype} {images.shape}. Use model.preprocess(image)[None], "
            "or model.adapt(image_size=...) for another size.",
        )
        return inference.run(readout, self.config, self._fast_params(), images)

    def _fast_params(self) -> Params:
        """Folded once, and again only if someone has put other arrays into `params`."""
        leaves = jax.tree.leaves(self.params)
        known, fast = self.__dict__.get("_folded", ((), None))
        if fast is None or not all(map(operator.is_, leaves, known)):
            fast = fast_params(self.config, self.params)
            if not inference.is_traced(fast):
                self.__dict__["_folded"] = leaves, fast
        return fast

    def likeliest(self, logits: Float[np.ndarray, " classes"], count: int) -> list[Prediction]:
        """The first `count` classes by one image's logits."""
        odds = np.exp(logits - logits.max())
        best = np.argsort(-logits, kind="stable")[:count]
        return [Prediction(self.class_names[i], float(odds[i] / odds.sum())) for i in best]


jax.tree_util.register_dataclass(
    Classifier, ["params"], ["config", "class_names", "preprocessing", "provenance"]
)


def _logits(config: ModelConfig, params: Params, images: Array) -> Array:
    return fast_forward(config, params, images).logits


def _features(config: ModelConfig, params: Params, images: Array) -> Array:
    return fast_forward(config, params, images).readout_features.mean(axis=1)


def from_weights(weights: native.Weights) -> Classifier:
    attention_implementation(weights.config)  # Refuses a back end that cannot run here.
    return Classifier(*weights._replace(params=jax.device_put(weights.params)))


def create(
    name: str = "cait_s24",
    *,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> Classifier:
    """A new, untrained model. `num_classes`, `precision` and any `model.*` setting are keywords."""
    require_choice("model", name, VARIANTS)
    for setting in settings:
        require_choice("model setting", setting, VARIANTS[name].settings())
    if class_names is not None:
        settings["num_classes"] = len(class_names)
    config = dataclasses.replace(VARIANTS[name], **settings)
    names = tuple(class_names or native.numbered_classes(config.num_classes))
    params = init_params(config, jax.random.key(seed))
    return from_weights(native.Weights(config, params, names, Preprocessing(config.image_size)))


def load(model: storage.PathLike, **settings: Any) -> Classifier:
    """A workdir, a saved model, a timm folder or file, a `.pth` file, or a name on the Hub.

    The keywords are `attention`, `remat` and `precision`, which is otherwise as it was saved.
    """
    for setting in settings:
        require_choice("setting for load", setting, RUNTIME_SETTINGS)
    weights, settings = read_weights(model), {k: v for k, v in settings.items() if v is not None}
    return from_weights(weights._replace(config=dataclasses.replace(weights.config, **settings)))


def fold_layerscale(model: Classifier) -> Classifier:
    """An equal model without γ, which has gone into each branch's last matrix and bias."""
    config, params = fold_gammas(model.config, model.params)
    return model.replace(config=config, params=params)
