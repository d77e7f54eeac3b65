//! `completions` and `man`: help that is generated from the argument definitions.

use anyhow::Result;
use clap::CommandFactory;

use super::Cli;
use crate::cli::output;

#[derive(clap::Args)]
pub(super) struct CompletionsArgs {
    /// The shell that will load the script
    shell: clap_complete::Shell,
}

pub(super) fn completions(args: CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "chunkserver", &mut script);
    output::bytes(&script)
}

/// Prints one page that holds every command.
pub(super) fn man() -> Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let mut page = Vec::new();
    let man = clap_mangen::Man::new(root.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    page.push_str(".SH COMMANDS\n");
    for command in root.get_subcommands() {
        describe(command, &mut page)?;
    }
    page.push_str(".SH \"EXIT STATUS\"\n0 on success, 1 on failure, 2 for wrong usage.\n");
    output::bytes(page.as_bytes())
}

/// Adds a subsection for `command`, and one for each command below it.
fn describe(command: &clap::Command, page: &mut String) -> Result<()> {
    let man = clap_mangen::Man::new(command.clone());
    let mut sections = Vec::new();
    man.render_synopsis_section(&mut sections)?;
    man.render_description_section(&mut sections)?;
    man.render_options_section(&mut sections)?;
    let name = command.get_bin_name().unwrap_or(command.get_name());
    page.push_str(&format!(".SS \"{name}\"\n"));
    for line in String::from_utf8(sections)?.lines() {
        page.push_str(if line.starts_with(".SH") { ".PP" } else { line });
        page.push('\n');
    }
    command
        .get_subcommands()
        .try_for_each(|inner| describe(inner, page))
}
