//! The reference pages are generated from the code: `UPDATE_EXPECT=1 cargo test reference`.

use expect_test::expect_file;
use karpenter_capi::testkit::{command, crds, metric_table};
use serde_json::Value;

use crate::support::{items, project, run, text};

fn table(headers: &[&str], rows: Vec<Vec<String>>) -> String {
    let cell = |cell: &String| cell.replace('|', "\\|").replace('<', "&lt;").replace('\n', " ");
    let rows: String = rows
        .iter()
        .map(|row| format!("| {} |\n", row.iter().map(cell).collect::<Vec<_>>().join(" | ")))
        .collect();
    if rows.is_empty() {
        rows
    } else {
        format!("\n| {} |\n|{}\n{rows}", headers.join(" | "), "---|".repeat(headers.len()))
    }
}

fn code(all: impl IntoIterator<Item = impl ToString>) -> String {
    all.into_iter().map(|it| format!("`{}`", it.to_string())).collect::<Vec<_>>().join(", ")
}

/// Returns a flag's row: its name, its environment variable, its default and its meaning.
fn flag(argument: &clap::Arg) -> Vec<String> {
    let mut name = Vec::new();
    if let Some(short) = argument.get_short() {
        name.push(format!("-{short},"));
    }
    if let Some(long) = argument.get_long() {
        name.push(format!("--{long}"));
    }
    let mut default = String::new();
    if argument.get_action().takes_values()
        && let Some([value, ..]) = argument.get_value_names()
    {
        name.push(value.to_string());
        default = code(argument.get_default_values().iter().map(|value| value.display()));
    }
    let choices = argument.get_possible_values();
    let choices = choices.iter().map(|choice| choice.get_name());
    let choices = code(choices.filter(|choice| !["true", "false"].contains(choice)));
    let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    let meaning = if help.is_empty() {
        let heading = argument.get_help_heading().unwrap_or_default();
        assert!(heading.contains("without effect"), "{name:?} has no help");
        "Upstream's; without effect".into()
    } else if choices.is_empty() {
        help
    } else {
        format!("{help}. One of {choices}")
    };
    let variable = code(argument.get_env().map(|variable| variable.display()));
    vec![code([name.join(" ")]), variable, default, meaning]
}

fn commands(parent: &clap::Command, path: &str) -> String {
    let section = |command: &clap::Command| {
        let path = format!("{path}{} ", command.get_name());
        if command.has_subcommands() {
            return commands(command, &path);
        }
        let examples = command
            .get_after_help()
            .unwrap_or_else(|| panic!("`{path}--help` has no examples"))
            .to_string();
        let examples: Vec<_> =
            examples.lines().filter_map(|line| line.strip_prefix("  ")).collect();
        let flags = command
            .get_arguments()
            .filter(|it| !it.is_hide_set() && it.get_id() != "help")
            .map(flag)
            .collect();
        let flags = table(&["Flag", "Variable", "Default", "Meaning"], flags);
        format!(
            "\n## {}\n\n{}.\n\n```sh\n{}\n```\n{flags}",
            path.trim(),
            command.get_about().unwrap(),
            examples.join("\n")
        )
    };
    parent.get_subcommands().filter(|it| it.get_name() != "help").map(section).collect()
}

fn fields(schema: &Value, path: &str, rows: &mut Vec<Vec<String>>) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let (inner, mark) =
            if field["type"] == "array" { (&field["items"], "[]") } else { (field, "") };
        let path = format!("{path}{name}{mark}");
        let choices = code(items(&inner["enum"]).iter().filter_map(Value::as_str));
        let form = if choices.is_empty() {
            inner["type"].as_str().unwrap_or("quantity").into()
        } else {
            choices
        };
        let is_required = items(&schema["required"]).contains(&name.as_str().into());
        let default = if is_required { "Required".into() } else { code(field.get("default")) };
        rows.push(vec![code([&path]), form, default, text(&field["description"]).into()]);
        if name != "conditions" {
            fields(inner, &format!("{path}."), rows);
        }
    }
}

#[test]
fn the_reference_matches_the_code() {
    let page = |title: &str, body: String| {
        format!(
            "# {title}\n\nGenerated from the code by `UPDATE_EXPECT=1 cargo test reference`.\n\
             {body}"
        )
    };
    let mut program = command();
    program.build();
    if cfg!(feature = "demo") {
        expect_file![project("docs/reference/commands.md")]
            .assert_eq(&page("Commands and flags", commands(&program, "")));
    }
    let kinds = crds().into_iter().map(|crd| {
        let spec = &crd["spec"];
        let mut rows = Vec::new();
        fields(&spec["versions"][0]["schema"]["openAPIV3Schema"], "", &mut rows);
        rows.retain(|row| row[0].contains('.'));
        let kind = text(&spec["names"]["kind"]);
        let group = text(&spec["group"]);
        let version = text(&spec["versions"][0]["name"]);
        format!(
            "\n## {kind}\n\n`{group}/{version}`\n{}",
            table(&["Field", "Type", "Default", "Meaning"], rows)
        )
    });
    expect_file![project("docs/reference/fields.md")].assert_eq(&page("Fields", kinds.collect()));
    let metrics = metric_table().into_iter().map(|[name, form, labels, help]| {
        vec![code([format!("karpenter_{name}")]), form, labels, help]
    });
    let note = "\nIn a fleet, a cluster's series also have the label `cluster`. An empty label is \
        left out.\n";
    let metrics = table(&["Name", "Type", "Labels", "Meaning"], metrics.collect());
    expect_file![project("docs/reference/metrics.md")]
        .assert_eq(&page("Metrics", format!("{note}{metrics}")));
}

#[test]
fn the_readmes_picture_is_what_plan_prints() {
    let session = format!(
        "$ karpenter-capi plan -f examples/\n{}",
        run(&["plan", "-f", &project("examples")], "").stdout
    );
    let line = |(at, line): (usize, &str)| {
        let fill = ["#7ee787", "#ffffff"].get(at).unwrap_or(&"#c9d1d9");
        let line = line.replace('&', "&amp;").replace('<', "&lt;").replace(' ', "\u{a0}");
        format!("<text x=\"16\" y=\"{}\" fill=\"{fill}\">{line}</text>\n", 28 + 20 * at)
    };
    let width = 32 + 9 * session.lines().map(str::len).max().unwrap();
    let height = 26 + 20 * session.lines().count();
    let picture = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"monospace\" font-size=\"14\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"6\" fill=\"#161b22\"/>\n{}</svg>\n",
        session.lines().enumerate().map(line).collect::<String>()
    );
    expect_file![project("docs/plan.svg")].assert_eq(&picture);
}
