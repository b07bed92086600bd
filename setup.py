"""Build the package from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(interpolation=None)
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {
    extra: settings[f"{extra}_requirements"].split()
    for extra in ("bags", "jpegxl", "lab", "evidence", "test", "dev")
}
extras["test"] += extras["bags"]
# The benchmarks and the site's build run from a checkout, where an editable install finds them.
packages = find_packages(
    include=["retime_nb*"], exclude=["retime_nb.benchmarks*", "retime_nb.site*"]
)

setup(
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license=settings["license"],
    keywords=settings["keywords"],
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require=extras | {"dev": extras["lab"] + extras["test"] + extras["dev"]},
    # The job notebooks and the files for the browser ship as they are.
    packages=[*packages, "retime_nb.jobs", "retime_nb.web"],
    package_dir={
        "retime_nb": "retime_nb",
        "retime_nb.jobs": "nbs/jobs",
        "retime_nb.web": "nbs/web",
    },
    package_data={
        "retime_nb": ["py.typed"],
        "retime_nb.jobs": ["*.ipynb"],
        "retime_nb.web": ["*.css", "*.html", "*.j2", "*.js"],
    },
    entry_points={
        "console_scripts": ["retime = retime_nb.cli.app:main"],
        "nbdev": [f"{settings['name']} = retime_nb._modidx:d"],
    },
)
