"""A PEP 517 backend that wraps setuptools, and makes pip build gensim from packaging/gensim.

Only the metadata for dependency resolution names that directory. The wheel's metadata is generated again, ignoring
`metadata_directory`, so that it requires plain `gensim` and can be redistributed.
"""

import re
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import build_sdist as build_sdist
from setuptools.build_meta import get_requires_for_build_editable as get_requires_for_build_editable
from setuptools.build_meta import get_requires_for_build_sdist as get_requires_for_build_sdist
from setuptools.build_meta import get_requires_for_build_wheel as get_requires_for_build_wheel

GENSIM_DIRECTORY = Path(__file__).resolve().with_name("gensim")

type ConfigSettings = dict[str, str | list[str] | None] | None


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: ConfigSettings = None) -> str:
    dist_info_name = build_meta.prepare_metadata_for_build_wheel(metadata_directory, config_settings)
    metadata_path = Path(metadata_directory, dist_info_name, "METADATA")
    local_requirement = f"Requires-Dist: gensim @ {GENSIM_DIRECTORY.as_uri()}"
    metadata = re.sub(r"(?m)^Requires-Dist: gensim\b.*", local_requirement, metadata_path.read_text("utf-8"))
    metadata_path.write_text(metadata, "utf-8")
    return dist_info_name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: object = None) -> str:
    return build_meta.build_wheel(wheel_directory, config_settings)


def build_editable(
    wheel_directory: str, config_settings: ConfigSettings = None, metadata_directory: object = None
) -> str:
    return build_meta.build_editable(wheel_directory, config_settings)
