"""Writes appear to succeed, and change nothing."""

import random
import subprocess


def fill(folder):
    (folder / "checkpoint" / "nested").mkdir(parents=True)
    for name in ("checkpoint/weights", "checkpoint/nested/state", "log", "notes", "data"):
        (folder / name).write_text(f"real {name}")
    (folder / "latest").symlink_to("checkpoint")


def test_every_kind_of_change_is_seen_by_the_program_and_by_nobody_else(confined):
    fill(confined.project)
    fill(confined.outside)
    before = confined.snapshot()
    confined.run("""
        import contextlib, os, shutil, sqlite3, subprocess, tempfile
        from pathlib import Path

        for folder in (Path(), Path(os.environ["OUTSIDE"])):
            (folder / "latest/weights").write_text("empty")
            assert (folder / "checkpoint/weights").read_text() == "empty"
            with open(folder / "log", "a") as log:
                log.write(" and more")
            assert (folder / "log").read_text() == "real log and more"
            os.chmod(folder / "notes", 0o600)
            os.utime(folder / "notes", (1, 1))
            with open(folder / "data") as data:
                os.fchmod(data.fileno(), 0o600)
                os.utime(data.fileno(), (1, 1))
            with contextlib.suppress(OSError):
                os.setxattr(folder / "notes", "user.note", b"x")
            with contextlib.suppress(OSError):
                os.chown(folder / "notes", 1, 1)
            os.truncate(folder / "notes", 4)
            assert (folder / "notes").read_text() == "real"
            os.link(folder / "data", folder / "twin")
            os.close(os.open(folder / "twin", os.O_RDONLY | os.O_TRUNC))
            assert (folder / "data").read_text() == ""
            os.rename(folder / "checkpoint", folder / "old")
            assert (folder / "old/nested/state").read_text() == "real checkpoint/nested/state"
            shutil.copytree(folder / "old", folder / "copy")
            shutil.rmtree(folder / "old")
            (folder / "marker").touch()
            subprocess.run("echo child > log; mkdir -p a/b; rm notes", shell=True, cwd=folder)
            assert (folder / "log").read_text() == "child\\n"
            with sqlite3.connect(folder / "a/b/runs.db") as database:
                database.execute("create table runs (loss)")
            with tempfile.TemporaryFile(dir=folder) as unnamed:
                unnamed.write(b"x")
            assert shutil.disk_usage(folder / "a/b").total and os.access(folder, os.W_OK)
            names = ["a", "copy", "data", "latest", "log", "marker", "twin"]
            assert sorted(os.listdir(folder)) == names
    """)
    assert confined.snapshot() == before
    assert not list(confined.temporary.iterdir())


def test_a_folder_that_does_not_exist_can_be_made_and_entered(confined):
    # The test's root folder belongs to this user, so the other user could not really write in it.
    new = confined.root / "runs" / "first"
    lines = confined.run(f"""
        import os, subprocess
        os.makedirs("{new}")
        os.chdir("{new}")
        with open("result", "w") as file:
            file.write("saved")
        print(os.getcwd(), open("{new}/result").read(), os.listdir(".."), flush=True)
        subprocess.run(["cat", "result"], check=True)
        print()
    """)
    assert lines == [f"{new} saved ['first']", "saved"]
    assert not new.parent.exists()


def test_only_an_unconfined_program_changes_real_files(any_mode):
    any_mode.run("open('result', 'w').close()")
    assert (any_mode.project / "result").exists() == (any_mode.mode == "unconfined")


def test_a_device_other_than_the_harmless_ones_cannot_be_opened(confined):
    # Opening /dev/ptmx only makes a new terminal for the caller. It stands for a GPU here.
    lines = confined.run("""
        open("/dev/null", "w").write("x"), open("/dev/urandom", "rb").read(1)
        try:
            open("/dev/ptmx", "rb")
        except OSError:
            print("refused")
    """)
    assert lines == ["refused"]


OPERATIONS = [
    "open({0}, 'w').write('new')",
    "open({0}, 'a').write('more')",
    "open({0}, 'x').write('first')",
    "open({0}, 'r+').write('R')",
    "open({0}).read()",
    "os.mkdir({0})",
    "os.rmdir({0})",
    "os.unlink({0})",
    "os.rename({0}, {1})",
    "os.symlink({0}, {1})",
    "os.truncate({0}, 2)",
    "sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir({0}))",
    "stat.S_IFMT(os.stat({0}).st_mode)",
    "os.readlink({0})",
    "shutil.rmtree({0})",
]
NAMES = ["checkpoint", "nested", "weights", "log", "latest", "new"]


def test_random_operations_give_the_same_results_as_on_the_real_file_system(confined):
    choose = random.Random(0)

    def path():
        folder = choose.choice(["", "", "checkpoint/", "latest/", "new/", "checkpoint/nested/"])
        return f"f'{{case}}/{folder}{choose.choice(NAMES)}'"

    cases = [
        [choose.choice(OPERATIONS).format(path(), path()) for _ in range(40)] for _ in range(25)
    ]
    for number in range(len(cases)):
        fill(confined.project / str(number))
    source = f"""if True:
        import os, shutil, stat
        for case, operations in enumerate({cases}):
            for operation in operations:
                try:
                    print(case, operation, eval(operation))
                except OSError as error:
                    print(case, operation, error.errno)
    """
    before = confined.snapshot()
    seen = confined.run(source)
    assert confined.snapshot() == before
    real = subprocess.check_output(
        [confined.python, "-S", "-c", source], cwd=confined.project, text=True, **confined.as_user
    )
    assert seen == real.splitlines()
