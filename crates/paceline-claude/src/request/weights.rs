//! Written by `cargo run -p paceline-claude --example fit -- --write`.

/// Tokens for each feature, on the older and the newer tokenizer.
#[rustfmt::skip]
#[allow(clippy::approx_constant)]
pub const WEIGHTS: [[f32; 2]; super::Feature::COUNT] = [
    [0.711, 1.038], // Word
    [0.064, 0.092], // Letter
    [0.334, 0.432], // InnerCapital
    [1.215, 1.246], // Number
    [0.369, 0.374], // Digit
    [0.612, 0.735], // SymbolRun
    [0.281, 0.328], // Symbol
    [1.045, 1.054], // LineBreak
    [0.680, 0.681], // Indent
    [0.060, 0.060], // Repeat
    [0.420, 0.420], // Cyrillic
    [0.700, 0.700], // TwoBytes
    [1.000, 1.000], // ThreeBytes
    [2.500, 2.500], // FourBytes
    [3.811, 3.753], // Request
    [3.684, 3.534], // Turn
    [3.560, 4.280], // JsonValue
    [28.083, 27.817], // ToolUse
    [9.961, 9.939], // Argument
    [16.033, 15.946], // ToolResult
    [28.965, 28.965], // ThinkingBudget
    [12.503, 12.473], // ThinkingBlock
    [0.230, 0.357], // SealedThinking
    [39.127, 39.655], // Document
    [537.634, 739.830], // Citations
    [99.831, 114.806], // Summary
    [650.000, 845.000], // SealedResult
    [15.822, 15.973], // Tool
    [113.934, 142.547], // OutputSchema
    [1.000, 1.000], // ListedToken
    [1.000, 1.000], // ImagePatch
    [2300.000, 2300.000], // PdfPage
];
