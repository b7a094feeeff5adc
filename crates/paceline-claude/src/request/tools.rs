//! The vendor's own tools, whose definitions the body does not show.

/// What a call to an MCP server is first guessed to add.
pub(super) const MCP_SERVER_TOKENS: u32 = 3000;

pub(super) struct BuiltIn {
    /// Tokens of its definition.
    pub definition: u32,
    /// A first guess at the input that running it adds within the call. Zero if the caller runs it.
    pub results: u32,
}

/// By the start of the tool's `type`; the first match counts. Definitions are the vendor's figures where it
/// gives any, and otherwise, like results, typical of recorded calls.
const BUILT_IN: [(&str, u32, u32); 14] = [
    ("bash", 245, 0),
    ("text_editor", 700, 0),
    ("computer_toolset", 4500, 0),
    ("browser_toolset", 6600, 0),
    ("computer", 1330, 0),
    ("memory", 1050, 0),
    ("wait", 200, 0),
    ("mcp_toolset", 0, 0),
    ("web_search", 1700, 10_000),
    ("web_fetch", 450, 4000),
    ("code_execution_20250522", 1300, 1500),
    ("code_execution", 4100, 4000),
    ("tool_search", 200, 500),
    ("advisor", 550, 1200),
];

/// `None` for a tool that the caller defines.
pub(super) fn built_in(kind: &str) -> Option<BuiltIn> {
    if matches!(kind, "" | "custom") {
        return None;
    }
    let listed = BUILT_IN.iter().find(|(start, ..)| kind.starts_with(start));
    let &(_, definition, results) = listed.unwrap_or(&("", 700, 0));
    Some(BuiltIn { definition, results })
}
