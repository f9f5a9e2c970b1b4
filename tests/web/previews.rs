//! What a preview shows is what happens.

use super::{Ui, links};
use crate::common::run_as_user;

#[test]
fn each_conflict_has_both_sides_and_a_choice_of_its_own() {
    run_as_user(|w| {
        w.start("seq 60 > f; printf 'a\\0' > binary", &[]);
        let edit = "sed -i 's/^10$/ten/; s/^30$/thirty/; s/^50$/fifty/' f; printf 'b\\0' > binary";
        w.turn("one", "use words", &[edit]);
        w.sh(
            "sed -i 's/^ten$/TEN/; s/^thirty$/THIRTY/; s/^fifty$/FIFTY/' f; printf 'c\\0' > binary",
        );
        let ui = Ui::of(w);
        let mut page = ui.get("preview?do=revert&id=p1");
        for part in [
            "use words",
            "<pre>TEN\n",
            "<pre>10\n",
            "Choose a side for 4 conflicts",
            "Markers need lines",
        ] {
            assert!(page.contains(part), "{part}: {page}");
        }
        assert!(!page.contains("All: keep both") && !page.contains("work of several"));
        let of_file = |page: &str| page.find("</span>f</span>:").unwrap();
        for (label, nth) in [
            ("Keep what is there now", 0),
            ("Take what was there before", 1),
            ("Keep both, with markers", 2),
        ] {
            page = ui.get(&links(&page[of_file(&page)..], label)[nth]);
        }
        assert!(page.contains("Choose a side for 1 conflict "), "{page}");
        assert!(ui.confirm(&page).contains("Choose a side"));
        let of_binary = page.find("</span>binary</span>:").unwrap();
        page = ui.get(&links(&page[of_binary..], "Take what was there before")[0]);
        assert!(!page.contains("in a terminal") && page.contains("It is binary or large."));
        let done = ui.follow(&ui.confirm(&page));
        assert!(
            done.contains("Done, as step") && done.contains("between markers"),
            "{done}"
        );
        let marked = "TEN\n<<<<<<< now\nFIFTY\n=======\n>>>>>>> before s1\n";
        assert_eq!(
            w.sh("grep -v '^[0-9]*$' f; grep -cx '30\\|50' f"),
            format!("{marked}2\n")
        );
        assert_eq!(w.read("binary"), "a\0");

        let again = ui.get("preview?do=revert&id=p1&settle=markers");
        assert!(again.contains("have markers already"), "{again}");
        assert!(!ui.confirm(&again).starts_with("HTTP/1.1 303"));
        assert_eq!(w.sh("grep -c '<<<' f"), "1\n");
    });
}

#[test]
fn a_preview_has_the_lines_that_will_change_wherever_they_are() {
    run_as_user(|w| {
        w.start("mkdir d; echo inner > d/f; echo gone > gone; echo distant > ~/far; ln -s target link; touch tool", &[]);
        let edit = "mv d e; echo edited > e/f; rm gone; echo made > made; ln -sfn other link; chmod 700 tool";
        w.turn("one", "edit", &[edit, "echo changed > ~/far"]);
        let ui = Ui::of(w);
        for action in ["do=revert&id=p1", "do=rewind&when=start"] {
            let page = ui.get(&format!("preview?{action}&outside=1"));
            let sides = [
                ("old", "edited made other changed"),
                ("new", "inner gone target distant"),
            ];
            for (side, words) in sides {
                let start = format!("{side}\" data-n=\"1\">");
                let rows = page.split(&start).skip(1);
                let rows = Vec::from_iter(rows.map(|row| row.split("</div>").next().unwrap()));
                let is_there = |word| rows.iter().any(|row| row.contains(word));
                assert!(words.split(' ').all(is_there), "{action} {side}: {rows:?}");
            }
            assert!(page.contains("Its mode goes from 700 to 6"), "{page}");
        }
        assert!(ui.get("planned?do=revert&id=p1&show=made").contains("made"));
    });
}
