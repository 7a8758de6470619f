import random
from pathlib import Path

import pytest

from dtf.cluster.hosts import Host, expand, expand_counts, parse_hosts, read_hostfile
from dtf.errors import UsageError


@pytest.mark.parametrize(
    ("nodelist", "names"),
    [
        ("n[1,2]", "n1 n2"),
        ("a,b[001,003],c", "a b001 b003 c"),
        ("x003,x0[10-11],x-m11-16", "x003 x010 x011 x-m11-16"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("n[9-10]-ib", "n9-ib n10-ib"),
    ],
)
def test_node_lists(nodelist, names):
    assert expand(nodelist) == names.split()


@pytest.mark.parametrize("nodelist", ["n[1-", "n1]", "n[]", "n[3-1]", "n[a-b]", "n[[1]]", "n[0-9999][0-9999]"])
def test_bad_node_lists(nodelist):
    with pytest.raises(UsageError, match="The host list"):
        expand(nodelist)


@pytest.mark.slow
def test_node_lists_agree_with_scontrol(cluster):
    def numbers(draw):
        width, low = draw.randint(1, 4), draw.choice([0, 8, 97, draw.randrange(2000)])
        return draw.choice([f"{low:0{width}}", f"{low:0{width}}-{low + draw.randrange(4):0{width}}"])

    def entry(draw):
        groups = [",".join(numbers(draw) for _ in range(draw.randint(1, 3))) for _ in range(draw.randint(0, 2))]
        stems = draw.choices(["n", "gpu-a", "x0", "r2.c", "nid_"], k=2)
        return "".join(f"{stem}[{group}]" for stem, group in zip(stems, groups, strict=False)) or stems[0] + "07"

    draws = map(random.Random, range(300))
    lists = [",".join(entry(draw) for _ in range(draw.randint(1, 4))) for draw in draws]
    answers = cluster[0].sh('for list; do scontrol show hostnames "$list"; echo; done', *lists).strip().split("\n\n")
    assert [expand(nodelist) for nodelist in lists] == [answer.split() for answer in answers]


def test_counts():
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]
    with pytest.raises(UsageError):
        expand_counts("2(x")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_host_files_as_people_save_them(encoding):
    text = "# ours\r\n\r\na slots=4 max_slots=8  # fast\r\n\tb:2\r\nme@c.example.org\r\nn[1-2]\tSlots = 3\r\n"
    Path("hosts").write_bytes((text + "[fd00::1]:2\r\nfd00::2\r\na:1\r\nd\r\nd").encode(encoding))
    assert [(host.name, host.slots) for host in read_hostfile(Path("hosts"))] == [
        *[("a", 5), ("b", 2), ("me@c.example.org", None), ("n1", 3), ("n2", 3)],
        *[("fd00::1", 2), ("fd00::2", None), ("d", None)],
    ]


@pytest.mark.parametrize("line", ["a b", "a:x", "a slots=0", "a:2 slots=2", "-oProxyCommand=x", "a;b", "n[1-", ","])
def test_a_bad_line_is_named(line):
    Path("hosts").write_text(f"good\n\n{line}\n")
    with pytest.raises(UsageError, match=r"^hosts, line 3: "):
        read_hostfile(Path("hosts"))


def test_the_flag():
    assert parse_hosts("a, n[1,2]:4,10.0.0.1") == [Host("a"), Host("n1", 4), Host("n2", 4), Host("10.0.0.1")]


def test_any_text_gives_hosts_or_a_usage_error():
    for draw in map(random.Random, range(3000)):
        try:
            hosts = parse_hosts("".join(draw.choices("ab01[]-,:@. $²", k=draw.randint(0, 9))))
        except UsageError:
            continue
        assert hosts and not any(host.name.startswith("-") or set(host.name) & set("[], $") for host in hosts)
