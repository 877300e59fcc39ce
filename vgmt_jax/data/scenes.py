"""The built-in corpus: captions of small synthetic scenes, with region features.

"A young teacher paints a red bat in the park." specifies neither the teacher's gender nor the
sense of "bat". The German translation requires both, and only the image determines them.
"""

import functools
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vgmt_jax.data.feature_store import FeatureSpec, Picture, write_store
from vgmt_jax.text_files import encode_lines

SPLIT_SIZES = {"train": 1500, "val": 200, "test": 600}

JOBS = {
    "teacher": ("Lehrer", "Lehrerin"),
    "doctor": ("Arzt", "Ärztin"),
    "cook": ("Koch", "Köchin"),
    "baker": ("Bäcker", "Bäckerin"),
    "farmer": ("Bauer", "Bäuerin"),
    "dancer": ("Tänzer", "Tänzerin"),
    "singer": ("Sänger", "Sängerin"),
    "student": ("Student", "Studentin"),
}
# Each sense of a noun, with its grammatical gender.
OBJECTS = {
    "bat": (("Fledermaus", "f"), ("Schläger", "m")),
    "crane": (("Kranich", "m"), ("Kran", "m")),
    "seal": (("Robbe", "f"), ("Siegel", "n")),
    "bow": (("Schleife", "f"), ("Bogen", "m")),
    "trunk": (("Koffer", "m"), ("Baumstamm", "m")),
    "dog": (("Hund", "m"),),
    "cat": (("Katze", "f"),),
    "horse": (("Pferd", "n"),),
    "bicycle": (("Fahrrad", "n"),),
    "ball": (("Ball", "m"),),
}
ADJECTIVES = {"young": "jung", "tall": "groß", "happy": "fröhlich", "tired": "müd", "": ""}
COLORS = {
    "red": "rot",
    "blue": "blau",
    "green": "grün",
    "white": "weiß",
    "black": "schwarz",
    "yellow": "gelb",
}
VERBS = {"sees": "sieht", "paints": "malt", "finds": "findet", "photographs": "fotografiert"}
LOCATIONS = {
    "in the park": "im Park",
    "on the street": "auf der Straße",
    "at the beach": "am Strand",
    "in the garden": "im Garten",
    "on a bridge": "auf einer Brücke",
    "in the snow": "im Schnee",
}
DISTRACTORS = ("cloud", "tree", "stone", "fence")
# By gender: the indefinite article and the adjective ending.
_ACCUSATIVE = {"m": ("einen", "en"), "f": ("eine", "e"), "n": ("ein", "es")}

# The groups of German words that only the image disambiguates.
IMAGE_WORDS = (
    *JOBS.values(),
    *(tuple(word for word, _ in senses) for senses in OBJECTS.values() if len(senses) > 1),
)
_LABELS = (
    *("man", "woman"),
    *(word for senses in OBJECTS.values() for word, _ in senses),
    *(location.split()[-1] for location in LOCATIONS),
    *DISTRACTORS,
)
SPEC = FeatureSpec(detector="built-in scenes", width=64, regions=6, labels=_LABELS)


class Scene(NamedTuple):
    """A person who acts on an object. The strings are English keys of this module's tables."""

    adjective: str
    job: str
    verb: str
    color: str
    object_noun: str
    location: str
    is_woman: bool
    sense_index: int  # into `OBJECTS[object_noun]`

    def format_english(self) -> str:
        """Returns the English caption, which depends on neither `is_woman` nor `sense_index`."""
        subject = f"{self.adjective} {self.job}".strip()
        return f"A {subject} {self.verb} a {self.color} {self.object_noun} {self.location}."

    def format_german(self) -> str:
        """Returns the German caption."""
        subject_words = ["Eine" if self.is_woman else "Ein"]
        if self.adjective:
            subject_words.append(ADJECTIVES[self.adjective] + ("e" if self.is_woman else "er"))
        subject = " ".join([*subject_words, JOBS[self.job][self.is_woman]])
        noun, gender = OBJECTS[self.object_noun][self.sense_index]
        article, ending = _ACCUSATIVE[gender]
        direct_object = f"{article} {COLORS[self.color]}{ending} {noun}"
        return f"{subject} {VERBS[self.verb]} {LOCATIONS[self.location]} {direct_object}."

    def sample_image(self, name: str, rng: np.random.Generator) -> Picture:
        """Returns regions for the person, the object, the location and up to three distractors.

        A region's features are the sum of the embeddings of its label and attributes, plus
        Gaussian noise.
        """
        # A region is its label, followed by its attributes.
        scene_regions = [
            ("woman" if self.is_woman else "man", self.job, self.adjective, self.verb),
            (OBJECTS[self.object_noun][self.sense_index][0], self.color),
            (self.location.split()[-1],),
        ]
        distractors = rng.choice(DISTRACTORS, rng.integers(SPEC.regions - len(scene_regions) + 1))
        regions = list(rng.permutation(np.array(scene_regions, dtype=object)))
        regions += [(label,) for label in distractors]
        features = np.array([sum(map(_embed_word, region)) for region in regions])
        corners = np.sort(rng.random((len(regions), 2, 2)), axis=1)
        return Picture(
            name,
            features=features + 0.3 * rng.standard_normal(features.shape),
            boxes=corners.reshape(-1, 4),
            labels=np.array([_LABELS.index(region[0]) for region in regions]),
            scores=np.repeat([0.95, 0.3], [len(scene_regions), len(distractors)]),
        )


def sample_scenes(count: int, rng: np.random.Generator) -> list[Scene]:
    """Returns `count` scenes with distinct English captions."""
    choices = [list(table) for table in (ADJECTIVES, JOBS, VERBS, COLORS, OBJECTS, LOCATIONS)]
    shape = [len(words) for words in choices]
    flat_indices = rng.choice(np.prod(shape), count, replace=False)
    scenes = []
    for indices in zip(*np.unravel_index(flat_indices, shape), strict=True):
        adjective, job, verb, color, noun, location = (
            words[index] for words, index in zip(choices, indices, strict=True)
        )
        is_woman = bool(rng.integers(2))
        sense_index = int(rng.integers(len(OBJECTS[noun])))
        scenes.append(Scene(adjective, job, verb, color, noun, location, is_woman, sense_index))
    return scenes


def write_corpus(directory: Path, seed: int = 0, sizes: dict[str, int] = SPLIT_SIZES) -> None:
    """Writes the English-German corpus.

    Args:
        directory: The output directory. The feature store is its subdirectory `features`.
        seed: The seed of the scenes and their features.
        sizes: The number of sentence pairs in each split.
    """
    rng = np.random.default_rng(seed)
    scenes = iter(sample_scenes(sum(sizes.values()), rng))
    with write_store(directory / "features", SPEC) as writer:
        for split, size in sizes.items():
            scenes_by_name = {f"{split}-{index}": next(scenes) for index in range(size)}
            for name, scene in scenes_by_name.items():
                writer.add(scene.sample_image(name, rng))
            lines_by_suffix = {
                "en": [scene.format_english() for scene in scenes_by_name.values()],
                "de": [scene.format_german() for scene in scenes_by_name.values()],
                "images": list(scenes_by_name),
            }
            for suffix, lines in lines_by_suffix.items():
                (directory / f"{split}.{suffix}").write_bytes(encode_lines(lines))


@functools.cache
def _embed_word(word: str) -> np.ndarray:
    """Returns a fixed random vector for `word`, [SPEC.width]."""
    return 0.7 * np.random.default_rng(zlib.crc32(word.encode())).standard_normal(SPEC.width)
