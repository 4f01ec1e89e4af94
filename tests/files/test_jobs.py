from collections.abc import Callable
from pathlib import Path

import pytest

from rackward.adapters.emulated.memos import duration_of
from rackward.events.errors import InputError
from rackward.events.jobs import JobSpec, RoleSpec
from rackward.files.jobs import Submission, read_jobs
from support.shared import shared_data

Save = Callable[..., Path]
HEADER = "name,submit,nodes,duration\n"
CLEAN = "name,submit,nodes,duration,restart_safe\ncafé,10.5,16,3600,true\nb,0,1,90.25,false\n"
JOBS = [
    Submission(0, JobSpec(name="b", nodes=1, emulated={"duration": 90.25})),
    Submission(10.5, JobSpec(name="café", nodes=16, emulated={"duration": 3600}, restart_safe=True)),
]
MARCH_14 = 1_773_446_400


def rows(submits: list[str], durations: list[str], separator: str = "\t") -> str:
    lines = [
        (f"j{n}", at, "1", length) for n, (at, length) in enumerate(zip(submits, durations, strict=True))
    ]
    return HEADER.replace(",", separator) + "\n".join(separator.join(line) for line in lines)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", ";").replace(".", ",").replace("true", "WAHR"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Jobs of March,,,,\nname submit nodes duration\n\n" + CLEAN.replace("\n", "\n,,,,\n"),
        CLEAN.replace("name", "Name").replace("restart_safe", "Restart Safe").replace("true", "Yes"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",false", ",").replace("3600", "1h").replace(",16,", ",16.0,"),
        CLEAN.replace("10.5", '"10,5"').replace("90.25", '"90,25"'),
        CLEAN.replace("\nb,", "\nname,submit,nodes,duration,restart_safe\nb,"),
        CLEAN + "# old,0,1,60\n",
        CLEAN + "Total,10.5,17,3690.25,\n",
        "| nodes | name | duration | submit | restart-safe |\n|---|---|---|---|---|\n"
        "| 16 | café | 3600 | 10.5 | x |\n| 1 | b | 90.25 | 0 | |\n",
    ],
    ids=range(16),
)
def test_a_file_as_people_save_it_gives_the_jobs_of_a_clean_one(saved: Save, content: str | bytes) -> None:
    jobs = read_jobs(saved(content))
    assert (jobs.submissions, jobs.origin) == (JOBS, None)


def test_every_optional_column_reaches_the_job(saved: Save) -> None:
    text = (
        HEADER.strip() + ",slice,priority,restart_safe,interactive,checkpoint_interval,class,spread,pool,"
        "partition,account,qos,namespace,time_limit\n"
        "a,0,32,60,16,-2,1,1,30m,moe,1,west,gpu,lab,high,ml,2h\nb,0,1,60\nc,0,1,60\n"
    )
    full, bare, _ = (submission.spec for submission in read_jobs(saved(text)).submissions)
    assert full == JobSpec(
        name="a",
        nodes=32,
        emulated={"duration": 60, "checkpoint_interval": 1800},
        slice=16,
        priority=-2,
        restart_safe=True,
        interactive=True,
        time_limit=7200,
        workload_class="moe",
        spread=True,
        pool="west",
        labels={"partition": "gpu", "account": "lab", "qos": "high", "namespace": "ml"},
    )
    assert bare == JobSpec(name="b", nodes=1, emulated={"duration": 60})


def test_jobs_of_one_instant_keep_the_order_of_the_file(saved: Save) -> None:
    jobs = read_jobs(saved(HEADER + "z,5,1,1\ny,0,1,1\na,5,1,1\n"))
    assert [submission.spec.name for submission in jobs.submissions] == ["y", "z", "a"]


def test_a_job_called_total_is_still_a_job(saved: Save) -> None:
    assert len(read_jobs(saved(HEADER + "a,0,1,1\nb,0,1,1\ntotal,0,4,1\n")).submissions) == 3


def test_what_is_left_out_is_noted(saved: Save) -> None:
    notes = read_jobs(saved("name,submit,nodes,duration,priorty\n#a,0,1,1\n#b,0,1,1\nc,0,1,1,5")).notes
    assert "start with # (2, the first on line 2)" in notes[0]
    assert "column 'priorty' (did you mean 'priority'?)" in notes[1]


def test_a_unit_in_a_heading_scales_its_column(saved: Save) -> None:
    (job,) = read_jobs(saved("name,submit [min],nodes,Duration (h)\na,2,1,1.5")).submissions
    assert (job.at, duration_of(job.spec)) == (120, 5400)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2026-03-14T00:00:00", "2026-04-02T13:30:00"),
        ("2026-03-14T01:00:00+01:00", "2026-04-02 13:30:00.000 UTC"),
        ("2026/03/14", "2026/4/2 13:30"),
        ("14.03.2026 00:00", "02.04.26 13:30"),
        ("14/03/2026 00:00", "02/04/2026 13:30"),
        ("3/14/2026 12:00 AM", "4/2/2026 1:30 PM"),
        ("March 14th, 2026", "2-Apr-26 13:30"),
        ("Sat Mar 14 00:00:00 2026", "Thu, 02 Apr 2026 13:30:00"),
        ("2026-03-14 01:00 GMT+1", "2026-04-02 08:30 UTC-05:00"),
        ("1773446400", "1775136600"),
        ("1773446400000", "1775136600000"),
        ("1773446400000000", "1775136600000000000"),
        ("202603140000", "20260402133000"),
    ],
)
def test_timestamps_count_from_the_first_submission(saved: Save, first: str, second: str) -> None:
    jobs = read_jobs(saved(rows([second, first], ["1", "1"])))
    assert jobs.origin == MARCH_14
    assert [submission.at for submission in jobs.submissions] == [0, 19 * 86_400 + 13.5 * 3600]


@pytest.mark.parametrize(
    ("separator", "durations", "first"),
    [
        (",", ["1.234", "60"], 1.234),
        (",", ['"3,600"', "0.5"], 3600),
        (";", ["1,234", "0,5"], 1.234),
        (";", ["1.234", "0,5"], 1234),
        (";", ["1 234,5", "60"], 1234.5),
        ("\t", ["1,234", "1,209,600"], 1234),
        ("\t", ["1,5 h", "60"], 5400),
        ("\t", ["1,2E+03", "60"], 1200),
    ],
)
def test_the_rest_of_the_file_settles_a_decimal_mark(
    saved: Save, separator: str, durations: list[str], first: float
) -> None:
    assert duration_of(read_jobs(saved(rows(["0", "0"], durations, separator))).submissions[0].spec) == first


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,0,1,60\n", "no header row"),
        ("name,submit,nodes\na,0,1", "line 1: .*no column duration"),
        ("name,submit,nodes,nodes,duration\n", "two columns are called 'nodes'"),
        (HEADER + "a,0,1,60\n\na,5,1,60", "line 4: name 'a' is also on line 2"),
        (HEADER + ",0,1,60", "line 2: name ''"),
        (HEADER + "a,0,0,60", "line 2: nodes '0'"),
        (HEADER + "a,0,1.5,60", "line 2: nodes '1.5'"),
        (HEADER + "a,0,1000000000,60", "from 1 to 32,768"),
        (HEADER + "a,-5,1,60", "line 2: submit .*negative"),
        (HEADER + "a,soon,1,60", "line 2: submit 'soon' is not a time"),
        (HEADER + "a,0,1,nan", "line 2: duration 'nan'"),
        (HEADER + "a,0,1,", "line 2: duration ''"),
        (CLEAN + "c,0,4,72", "line 4: 'c,0,4,72' has 4 cells, and the header has 5"),
        (CLEAN + "c,0,4,72\n\n", "line 4: 'c,0,4,72' has 4 cells"),
        (CLEAN + "c,0,4,7200\nd,0,4,72", "line 5: 'd,0,4,72' has 4 cells"),
        (HEADER + "a,0,1,60,5", "line 2: .*5 cells"),
        (HEADER + 'a,0,1,60\n"b,0,1,60\nc,0,1,60\n', "line 3: a quote is never closed"),
        (HEADER + "a" * 200_000, "line 2: .*a cell has over"),
        (CLEAN.replace("true", "maybe"), "line 2: restart_safe 'maybe'"),
        (HEADER.strip() + ",checkpoint_interval\na,0,1,60,0", "line 2: checkpoint_interval '0'"),
        (HEADER.strip() + ",time_limit\na,0,1,60,0", "line 2: time_limit '0' would end the job"),
        (rows(["0"], ["1,234"]), "may be 1.234 or 1234"),
        (rows(["01/02/2026"], ["1"]), "day or the month first"),
        (rows(["13/02/2026", "02/13/2026"], ["1", "1"]), "day or the month first"),
        (rows(["2026-02-30"], ["1"]), "is not a time"),
        (rows(["2026-03-14", "60"], ["1", "1"]), "line 3: .*one kind of time"),
        (rows(["2026-03-14T00:00Z", "2026-03-14T00:00"], ["1", "1"]), "line 3: .*no time zone"),
        (rows(["46082.375", "46083.604166667"], ["1", "1"]), "may be a date or a number of seconds"),
        (rows(["46082.5", "46083"], ["1", "1"]), "may be a date or a number of seconds"),
        (rows(["46082", "46083"], ["1", "1"]), "may be a date or a number of seconds"),
        (rows(["20260301", "20260302"], ["1", "1"]), "line 2: submit '20260301' may be a date"),
        (rows(["1.77345E+12"], ["1"]), "a spreadsheet rounded"),
        (rows(["March 2026"], ["1"]), "is not a time"),
        (rows(["14 March 09:30"], ["1"]), "is not a time"),
        (rows(["2026-03-14 09:30 CST"], ["1"]), "is not a time"),
        (rows(["32/03/26"], ["1"]), "is not a time"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(saved: Save, text: str, message: str) -> None:
    with pytest.raises(InputError, match=message):
        read_jobs(saved(text))


@pytest.mark.parametrize(
    ("heading", "submits"),
    [("submit", [0, 46082]), ("submit", [43200, 46800]), ("submit (s)", [46082, 46083])],
)
def test_seconds_that_resemble_dates_are_read_where_the_file_settles_it(
    saved: Save, heading: str, submits: list[int]
) -> None:
    text = rows(list(map(str, submits)), ["1", "1"]).replace("submit", heading)
    assert [job.at for job in read_jobs(saved(text)).submissions] == submits


def test_a_duration_is_never_taken_for_a_date(saved: Save) -> None:
    jobs = read_jobs(saved(rows(["1-02:03:04", "260314m"], ["1", "1"])))
    assert ([job.at for job in jobs.submissions], jobs.origin) == ([93_784, 260_314 * 60], None)


def test_a_real_trace_is_read_whole() -> None:
    jobs = read_jobs(shared_data("scenarios/traces-4/jobs.csv"))
    assert (len(jobs.submissions), jobs.notes) == (5407, [])


@pytest.mark.parametrize(
    "content",
    [
        "name,submit,roles,duration\nserve,0,lead:1 work:32:16,60\n",
        "name,submit,nodes,roles,duration\nserve,0,,lead:1;work:32:16,60\n",
        'name,submit,nodes,Roles,duration\nserve,0,33,"lead:1, work:32:16",60\n',
        "name;submit;roles;duration\r\nserve;0;lead:1+work:32:16;60\r\n",
    ],
)
def test_roles_stand_in_for_nodes(tmp_path: Path, content: str) -> None:
    (path := tmp_path / "jobs.csv").write_text(content)
    roles = (RoleSpec("lead", 1), RoleSpec("work", 32, 16))

    assert read_jobs(path).submissions == [
        Submission(0, JobSpec(name="serve", nodes=33, roles=roles, emulated={"duration": 60}))
    ]


@pytest.mark.parametrize(
    ("nodes", "roles", "words"),
    [
        ("", "", "neither nodes nor roles"),
        ("4", "a:1 b:2", "is not the 3 of its roles"),
        ("", "work", "NAME:NODES"),
        ("", "work:0", "NAME:NODES"),
        ("", "work:4:2:1", "NAME:NODES"),
        ("", "+", "NAME:NODES"),
        ("", "work:" + "9" * 5000, "NAME:NODES"),
        ("", "work:4:16", "larger than itself"),
        ("", "a:1 a:2", "two roles are named"),
        ("", "a:32768 b:1", "keep a job to 32,768"),
        ("", " ".join(f"r{number}:1" for number in range(17)), "keep it to 16"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_roles_are_refused_with_their_line(tmp_path: Path, nodes: str, roles: str, words: str) -> None:
    (path := tmp_path / "jobs.csv").write_text(
        f"name,submit,nodes,roles,duration\nserve,0,{nodes},{roles},60\n"
    )

    with pytest.raises(InputError, match=f"2.*{words}"):
        read_jobs(path)


def test_the_columns_for_hangs_and_kept_state(saved: Save) -> None:
    header = HEADER.strip() + ",keeps_state,saves_on_stop,hang_after\n"
    a, b = (
        each.spec for each in read_jobs(saved(header + "a,0,2,60,yes,false,5m\nb,0,2,60,,,\n")).submissions
    )
    assert (a.emulated, a.progress, a.hang_after) == ({"duration": 60, "keeps_state": 1}, True, 300)
    assert (b.emulated, b.progress, b.hang_after) == ({"duration": 60}, False, None)
    with pytest.raises(InputError, match="any pause"):
        read_jobs(saved(header + "a,0,2,60,,,0\n"))


def test_a_least_size_is_read_and_is_none_if_it_is_the_full_one(saved: Save) -> None:
    jobs = read_jobs(saved(HEADER.strip() + ",Min Nodes\na,0,32,60,16\nb,0,32,60,\nc,0,32,60,32\n"))
    assert [each.spec.min_nodes for each in jobs.submissions] == [16, None, None]


@pytest.mark.parametrize("error", ["#DIV/0!", "#REF!", "#NAME?"])
def test_a_spreadsheets_error_in_the_first_column_is_no_comment(saved: Save, error: str) -> None:
    with pytest.raises(InputError, match="line 3: min_nodes '#"):
        read_jobs(saved(f"min_nodes,{HEADER}#16,old,0,32,60\n{error},a,0,32,60\n"))


@pytest.mark.parametrize(
    ("row", "words"),
    [("32,,33", "above the job's 32"), ("32,,0", "min_nodes"), (",a:16 b:16,16", "a job with roles")],
)
def test_a_least_size_that_cannot_be_is_refused(saved: Save, row: str, words: str) -> None:
    with pytest.raises(InputError, match=f"2.*{words}"):
        read_jobs(saved(f"name,submit,duration,nodes,roles,min_nodes\na,0,60,{row}\n"))
