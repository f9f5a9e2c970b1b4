use super::{MergedText, OnConflict, merge_text};

/// Takes back the change from the first version to the second, from under the others. `|` ends a line.
fn revert(versions: &[&str], choice: OnConflict) -> MergedText {
    let texts = Vec::from_iter(versions.iter().map(|it| it.replace('|', "\n").into_bytes()));
    let all = Vec::from_iter(texts.iter().map(Vec::as_slice));
    let [theirs, base, between @ .., ours] = &all[..] else {
        panic!("too few versions")
    };
    merge_text([base, ours, theirs], between, choice, "before")
}

fn shown(text: &[u8]) -> String {
    String::from_utf8_lossy(text).replace('\n', "|")
}

/// The last of each case is the result, or `!` for a conflict.
fn check(cases: &[&[&str]]) {
    let mut wrong = Vec::new();
    for case in cases {
        let (wanted, versions) = case.split_last().unwrap();
        let merged = revert(versions, OnConflict::Stop);
        let got = if merged.overlaps.is_empty() {
            shown(&merged.text)
        } else {
            "!".into()
        };
        wrong.extend((got != *wanted).then(|| format!("{case:?}\n    gives {got:?}")));
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
#[rustfmt::skip]
fn a_change_comes_out_from_beside_later_ones() {
    check(&[
        &["1|2|", "1|a|2|", "1|a|b|2|", "1|b|2|"],
        &["1|2|", "1|a|2|", "1|b|a|c|2|", "1|b|c|2|"],
        &["1|2|", "1|a|c|2|", "1|a|b|c|2|", "1|b|2|"],
        &["1|2|", "1|a|b|c|2|", "1|a|c|2|", "1|2|"],
        &["", "a|", "a|b|", "b|"],
        &["1", "1|a", "1|a|b", "1|b"],
        &["1|2|3|4|", "1|two|3|4|", "1|two|three|4|", "1|2|three|4|"],
        &["1|2|3|4|5|", "1|2|x|4|5|", "1|two|x|four|5|", "1|two|3|four|5|"],
        &["1|2|3|4|", "1|3|4|", "1|three|4|", "1|2|three|4|"],
        &["f() {|  a|}|", "f() {|  a|}||g() {|  a|}|", "f() {|  a|}||g() {|  a|}||h() {|  a|}|", "f() {|  a|}||h() {|  a|}|"],
        &["f() {|  a|}|", "f() {|  a|}||g() {|  a|}|", "f() {|  a|}||h() {|  a|}||g() {|  a|}|", "f() {|  a|}||h() {|  a|}|"],
        &["def f():|  pass|", "def f():|  pass||def g():|  pass|", "def f():|  pass||def g():|  pass||def h():|  pass|", "def f():|  pass||def h():|  pass|"],
        &["#[test]|fn z() {}|", "#[test]|fn a() {}||#[test]|fn z() {}|", "#[test]|fn a() {}||#[test]|fn b() {}||#[test]|fn z() {}|", "#[test]|fn b() {}||#[test]|fn z() {}|"],
        &["{|  \"a\": 1|}|", "{|  \"a\": 1,|  \"b\": 2|}|", "{|  \"a\": 1,|  \"b\": 2,|  \"c\": 3|}|", "{|  \"a\": 1,|  \"c\": 3|}|"],
        &["{|  \"a\": 1|}|", "{|  \"a\": 1,|  \"b\": 2|}|", "{|  \"a\": 1,|  \"c\": 3,|  \"b\": 2|}|", "{|  \"a\": 1,|  \"c\": 3|}|"],
        &["{|}|", "{|  \"b\": 2|}|", "{|  \"a\": 1,|  \"b\": 2|}|", "{|  \"a\": 1|}|"],
        &["x = {}|", "x = {|  b: 2|}|", "x = {|  b: 2,|  c: 3|}|", "x = {|  c: 3|}|"],
        &["import { a } from 'm'|", "import { a, b } from 'm'|", "import { a, b, c } from 'm'|", "import { a, c } from 'm'|"],
        &["f(a, 3, b)|", "f(a, 9, b)|", "f(a, 9, c)|", "f(a, 3, c)|"],
        &["if a:|  x|", "if a:|  x|elif b:|  y|", "if a:|  x|elif b:|  y|else:|  z|", "if a:|  x|else:|  z|"],
    ]);
}

#[test]
#[rustfmt::skip]
fn a_change_comes_out_from_under_a_formatter() {
    check(&[
        &["call(first, retries(3), last)|", "call(first, retries(9), last)|", "call(|  first,|  retries(9),|  last,|);|", "call(|  first,|  retries(3),|  last,|);|"],
        &["f(|  a,|  3,|)|", "f(|  a,|  9,|)|", "f(a, 9)|", "f(a, 3)|"],
        &["f(a, c)|", "f(a, b, c)|", "f(|  a,|  b,|  c,|);|", "f(|  a,|  c,|);|"],
        &["f(a)|", "f(a, b)|", "f(|  a,|  b,|);|", "f(|  a,|);|"],
        &["f()|", "f(a)|", "f(|  a,|);|", "f();|"],
        &["f(a, b, c)|", "f(a, c)|", "f(|  a,|  c,|);|", "f(|  a,|  b,|  c,|);|"],
        &["f(a, b)|", "f(a)|", "f(|  a,|);|", "f(|  a,|  b,|);|"],
        &["x = 'old'|", "x = 'new'|", "x = \"new\";|", "x = \"old\";|"],
        &["x = 'say \"a\"'|", "x = 'new'|", "x = \"new\";|", "x = 'say \"a\"';|"],
        &["a()|c()|", "a()|b()|c()|", "a();|b();|c();|", "a();|c();|"],
        &["m(x => x + 1)|", "m(x => x + 2)|", "m((x) => x + 2);|", "m((x) => x + 1);|"],
        &["v = a + 3|", "v = a + 9|", "v = (|    a|    + 9|)|", "v = (|    a|    + 3|)|"],
        &["def f():|  a|  if b:|    c|  d|", "def f():|  a|  d|", "def f():|    a|    d|", "def f():|    a|    if b:|        c|    d|"],
        &["f {|  a|  b|}|", "f {|  a|}|", "f {|\ta|}|", "f {|\ta|\tb|}|"],
        &["a|b|c|", "a|c|", "a\r|c\r|", "a\r|b\r|c\r|"],
        &["a|x = 3|b|", "a|x = 9|b|", "if c:|    a|    x = 9|    b|", "if c:|    a|    x = 3|    b|"],
        &["f {|  a|}|", "f {|  a|  b|}|", "f {|  a|  b|  c|}|", "f {|    a;|    b;|    c;|}|", "f {|    a;|    c;|}|"],
        // The formatter itself comes out from under a later change.
        &["f(a, 9, b)|", "f(|  a,|  9,|  b,|);|", "f(|  a,|  5,|  b,|);|", "f(a, 5, b)|"],
    ]);
}

#[test]
#[rustfmt::skip]
fn what_would_be_a_guess_is_a_conflict() {
    check(&[
        &["f(3)|", "f(9)|", "f(5)|", "!"],
        &["f(a, 3)|", "f(a, 9)|", "f(|  a,|  9,|)|", "f(|  a,|  5,|)|", "!"],
        &["x = 3|", "x = 9|", "x = 9 * y|", "!"],
        &["x = 3|", "x = 9|", "x = -9|", "!"],
        &["x = 3|", "x = 9|", "x = 9.5|", "!"],
        &["retries = 3|", "retries = 9|", "timeout = 9|", "!"],
        &["on 2024-01-05|", "on 2024-02-05|", "on 2024-02-30|", "!"],
        &["d/b:16|", "b:16|", "b:17|", "!"],
        &["1|2|3|", "1|3|", "1|new|3|", "!"],
        &["a|", "a|def f():|  x|", "a|def f():|  x|  y|", "!"],
        &["a|z|", "a|f() {|x|}|z|", "a|f() {|x|y|}|z|", "!"],
        &["a|z|", "a|def f(): 1|z|", "a|@cached|def f(): 1|z|", "!"],
        &["a|z|", "a|b()|z|", "a|if c:|  b()|z|", "!"],
        &["a|z|", "a|if b:|  c|z|", "a|if b:|  c|else:|  d|z|", "!"],
        &["a|z|", "if c:|  a|z|", "if c:|  a|  b|z|", "!"],
        &["a|z|", "a|\"\"\"|b|c|\"\"\"|z|", "a|\"\"\"|b|new|c|\"\"\"|z|", "!"],
        &["[a]|x = 1|", "[a]|x = 1|[b]|y = 2|", "[a]|x = 1|[b]|y = 2|z = 3|", "!"],
        &["a|b|c|", "a|c|", "if x:|  a|c|", "!"],
        &["f(|  a, // why|  b,|)|", "f(|  a,|  b,|)|", "f(a, b)|", "!"],
        &["s = \"a b\"|", "s = \"a  b\"|", "s = \"a   b\"|", "!"],
    ]);
}

#[test]
#[rustfmt::skip]
fn history_tells_which_line_is_which() {
    check(&[
        // It was copied, and then the original was changed again.
        &["a|n = 3|b|", "a|n = 9|b|", "a|n = 9|b|c|a|n = 9|b|", "a|n = 5|b|c|a|n = 9|b|", "!"],
        &["a|n = 3|b|", "a|n = 9|b|", "a|n = 3|b|", "", "a|n = 9|b|c|", "a|n = 3|b|c|"],
        &["import b|import z|", "import b|import z|import a|", "import a|import b|import z|", "import b|import z|"],
        &["fn first() {|  wait(3)|  finish()|}|p|q|r|s|t|", "fn first() {|  wait(9)|  finish()|}|p|q|r|s|t|", "p|q|r|s|t|fn first() {|  wait(9)|  finish()|}|", "p|q|r|s|t|fn first() {|  wait(3)|  finish()|}|"],
    ]);
}

#[test]
#[rustfmt::skip]
fn a_line_stays_with_its_block_when_blocks_that_are_alike_change_places() {
    check(&[
        &["a() {|  f(3)|}||b() {|  f(9)|}|", "a() {|  f(9)|}||b() {|  f(9)|}|", "b() {|  f(9)|}||a() {|  f(9)|}|", "b() {|  f(9)|}||a() {|  f(3)|}|"],
        &["a() {|  f(9)|}||b() {|  f(3)|}|", "a() {|  f(9)|}||b() {|  f(9)|}|", "b() {|  f(9)|}||a() {|  f(9)|}|", "b() {|  f(3)|}||a() {|  f(9)|}|"],
        &["a() {|  check()|  go()|}||b() {|  go()|}|", "a() {|  go()|}||b() {|  go()|}|", "b() {|  go()|}||a() {|  go()|}|", "b() {|  go()|}||a() {|  check()|  go()|}|"],
        &["web:|  image: x|  port: 1|db:|  image: x|  port: 2|", "web:|  image: x|  port: 2|db:|  image: x|  port: 2|", "db:|  image: x|  port: 2|web:|  image: x|  port: 2|", "db:|  image: x|  port: 2|web:|  image: x|  port: 1|"],
        &["[web]|on = 1|n = 1|[db]|on = 1|n = 2|", "[web]|on = 1|n = 2|[db]|on = 1|n = 2|", "[db]|on = 1|n = 2|[web]|on = 1|n = 2|", "[db]|on = 1|n = 2|[web]|on = 1|n = 1|"],
        &["a() {|  g()|  f(3)|}|keep|b() {|  g()|  f(9)|}|", "a() {|  g()|  f(9)|}|keep|b() {|  g()|  f(9)|}|", "b() {|    g();|    f(9);|}|keep;|a() {|    g();|    f(9);|}|", "!"],
    ]);
}

#[test]
#[rustfmt::skip]
fn a_merge_gives_nothing_that_means_something_else() {
    check(&[
        &["echo '$old'|", "echo 'new'|", "echo \"new\"|", "echo '$old'|"],
        &["import { b, z } from 'a'|", "import { b, z, m } from 'a'|", "import { b, m, z } from 'a'|", "!"],
        &["{|  \"a\": 1,|  \"c\": 3|}|", "{|  \"a\": 1,|  \"x\": 0,|  \"c\": 3|}|", "{|  \"a\": 1,|  \"x\": 0|}|", "{|  \"a\": 1|}|"],
        &["t = (a, c)|", "t = (a, b, c)|", "t = (b, c)|", "!"],
        &["t = ()|", "t = (1,)|", "t = (1, 2)|", "!"],
        &["f()|", "f(1)|", "f(1, 2)|", "f(2)|"],
        &["a()|b()|", "try:|  a()|except E:|  pass|b()|", "try:|  a()|  c()|except E:|  pass|b()|", "!"],
        &["if a:|  x()|  y()|", "if a:|  x()|y()|", "if a:|  x()|w()|y()|", "!"],
        &["if a:|  x()|  y()|", "if a:|  x()|y()|", "if a:|  x()|if b:|  w()|y()|", "!"],
        &["case 1:|  a()|}|", "case 1:|  a()|case 2:|  b()|}|", "case 1:|  a()|case 3:|case 2:|  b()|}|", "!"],
        &["f:|  x|  s = \"\"\"|   keep|\"\"\"|  y|", "f:|  x|  y|", "f:|    x|    y|", "f:|    x|    s = \"\"\"|   keep|\"\"\"|    y|"],
    ]);
}

#[test]
fn taking_theirs_drops_only_the_overlap_and_says_who_made_it() {
    let function = "function later() {|  return 1|}|";
    let (before, after) = ("a|n = 3|z|", "a|n = 9|z|");
    for later in [
        format!("a|n = 5|{function}z|"),
        format!("a|{function}n = 5|z|"),
    ] {
        let merged = revert(&[before, after, "a|n = 5|z|", &later], OnConflict::Theirs);
        assert_eq!(shown(&merged.text), later.replace('5', "3"));
        let [overlap] = &merged.overlaps[..] else {
            panic!("{merged:?}")
        };
        let sides = [&overlap.ours, &overlap.theirs, &overlap.dropped].map(|it| shown(it));
        assert_eq!(sides, ["n = 5|", "n = 3|", "n = 5|"]);
        assert_eq!(Vec::from_iter(overlap.changed_in.clone()), [0]);
        let at_once = revert(&[before, after, &later], OnConflict::Theirs);
        assert_eq!(at_once.text, merged.text);
    }
    let theirs = |versions: &[&str]| shown(&revert(versions, OnConflict::Theirs).text);
    assert_eq!(theirs(&["1|2|3|", "1|3|", "1|new|3|"]), "1|2|new|3|");
    assert_eq!(
        theirs(&["f(|  a,|  3,|)|", "f(|  a,|  9,|)|", "f(a, 9)|", "f(a, 5)|"]),
        "f(|  a,|  3,|)|"
    );
    let grown = "a|def f():|  x|  y|def g():|  z|";
    assert_eq!(theirs(&["a|", "a|def f():|  x|", grown]), "a|def g():|  z|");
}

#[test]
#[rustfmt::skip]
fn what_theirs_brings_back_has_the_present_layout() {
    for [versions @ .., wanted] in [
        ["def f():|  a|  n = 3|  z|", "def f():|  a|  n = 9|  z|", "def f():|    a|    n = 5|    z|", "def f():|    a|    n = 3|    z|"],
        ["def f():|  old(1)|", "def f():|  new(2)|", "def f():|    newer(3)|", "def f():|    old(1)|"],
        ["f {|  if a {|    b|  }||  z|}|", "f {|  x|  z|}|", "f {|\ty|\tz|}|", "f {|\tif a {|\t\tb|\t}||\tz|}|"],
        ["a|n = 3|m = 3|z|", "a|n = 9|z|", "a\r|n = 5\r|z\r|", "a\r|n = 3\r|m = 3\r|z\r|"],
        ["a\r|n = 3\r|z\r|", "a\r|n = 9\r|z\r|", "a|n = 5|z|", "a|n = 3|z|"],
        ["f:|  a|  b|  c|", "f:|  a|  c|", "f:\r|    a\r|    new\r|    c\r|", "f:\r|    a\r|    b\r|    new\r|    c\r|"],
        ["a|n = 3|z|", "a|n = 9|z|", "a|if c:|    n = 5|z|", "a|if c:|    n = 3|z|"],
        ["f:|  a|  n = 3", "f:|  a|  n = 9", "f:|    a|    n = 5", "f:|    a|    n = 3"],
        ["f:|  a|  n = `|  3`|", "f:|  a|  n = 9|", "f:|    a|    n = 5|", "f:|    a|    n = `|  3`|"],
    ] {
        let merged = revert(&versions, OnConflict::Theirs);
        assert_eq!(shown(&merged.text), wanted, "{versions:?}");
        assert_eq!(merged.overlaps.len(), 1, "{versions:?}");
    }
}

/// Every line is unique, so it is known what a merge must give, and what it may never lose.
#[test]
fn random_edits_never_lose_or_invent_a_line() {
    for seed in 0..crate::fuzz::rounds(400) as u64 {
        let (mut dice, mut next) = (fastrand::Rng::with_seed(seed), 100);
        let mut versions = vec![Vec::from_iter((0..12).map(|it| format!("w{it}")))];
        for _ in 0..4 {
            let mut lines = versions[versions.len() - 1].clone();
            let at = dice.usize(..=lines.len());
            let new = Vec::from_iter((0..dice.usize(..3)).map(|by| format!("w{}", next + by)));
            lines.splice(at..lines.len().min(at + dice.usize(..3)), new);
            versions.push(lines);
            next += 100;
        }
        let texts = Vec::from_iter(versions.iter().map(|it| it.join("|") + "|"));
        let texts = Vec::from_iter(texts.iter().map(String::as_str));
        let merged = revert(&texts, OnConflict::Theirs);
        let (text, [theirs, base, .., ours]) = (shown(&merged.text), &versions[..]) else {
            unreachable!()
        };
        let dropped = Vec::from_iter(merged.overlaps.iter().map(|it| shown(&it.dropped))).concat();
        let mut got = Vec::from_iter(
            text.split_terminator('|')
                .chain(dropped.split_terminator('|')),
        );
        let stays = ours
            .iter()
            .filter(|it| theirs.contains(it) || !base.contains(it));
        let back = theirs.iter().filter(|it| !base.contains(it));
        let mut wanted = Vec::from_iter(stays.chain(back).map(String::as_str));
        [&mut got, &mut wanted]
            .iter_mut()
            .for_each(|it| it.sort_unstable());
        assert_eq!(got, wanted, "seed {seed}: {texts:?} gives {text}");
    }
}

#[test]
fn any_texts_merge_without_a_panic_and_an_unchanged_side_gives_the_other() {
    const PARTS: [&str; 16] = [
        "a", "b", "\n", "\n", " ", "  ", ",", "(", ")", "{\n", "}\n", "'", "\"", "\r\n", "=", "#",
    ];
    let mut dice = fastrand::Rng::with_seed(0);
    for _ in 0..crate::fuzz::rounds(1000) {
        let mut parts = Vec::from_iter((0..dice.usize(..25)).map(|_| PARTS[dice.usize(..16)]));
        let [theirs, base, middle, ours] = [(); 4].map(|()| {
            for _ in 0..dice.usize(1..3) {
                let at = dice.usize(..=parts.len());
                let new = Vec::from_iter((0..dice.usize(..3)).map(|_| PARTS[dice.usize(..16)]));
                parts.splice(at..parts.len().min(at + dice.usize(..3)), new);
            }
            parts.concat()
        });
        for choice in [OnConflict::Markers, OnConflict::Theirs] {
            revert(&[&theirs, &base, &middle, &ours], choice);
        }
        assert_eq!(
            revert(&[&theirs, &base, &middle, &base], OnConflict::Stop).text,
            theirs.as_bytes()
        );
        assert_eq!(
            revert(&[&base, &base, &ours], OnConflict::Stop).text,
            ours.as_bytes()
        );
    }
}
