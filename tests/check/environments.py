"""Python environments that hold nothing but metadata."""

SITE = "lib/python3.12/site-packages"


def environment_files(prefix, requires=None, **versions):
    """Return the files by path. `requires` lists the requirements of some of the packages."""
    files = {f"{prefix}/bin/{name}": "" for name in ("activate", "python", "torchrun")}
    for name, version in versions.items():
        needs = "".join(f"Requires-Dist: {each}\n" for each in (requires or {}).get(name, ()))
        text = f"Name: {name}\nVersion: {version}\n{needs}\nRequires-Dist: torch<0\n"
        files[f"{prefix}/{SITE}/{name}-{version}.dist-info/METADATA"] = text
    return files
