//! Written by `cargo run -p paceline-claude --example fit -- --write`.

/// Tokens for each feature, on the older and the newer tokenizer.
#[rustfmt::skip]
#[allow(clippy::approx_constant)]
pub const WEIGHTS: [[f32; 2]; super::Feature::COUNT] = [
    [0.711, 1.039], // Word
    [0.064, 0.092], // Letter
    [0.334, 0.432], // InnerCapital
    [1.214, 1.245], // Number
    [0.369, 0.373], // Digit
    [0.612, 0.736], // SymbolRun
    [0.281, 0.329], // Symbol
    [1.044, 1.054], // LineBreak
    [0.680, 0.680], // Indent
    [0.060, 0.060], // Repeat
    [0.420, 0.420], // Cyrillic
    [0.700, 0.700], // TwoBytes
    [1.000, 1.000], // ThreeBytes
    [2.500, 2.500], // FourBytes
    [3.813, 3.752], // Request
    [3.682, 3.531], // Turn
    [3.561, 4.295], // JsonValue
    [28.115, 27.974], // ToolUse
    [9.965, 9.960], // Argument
    [16.046, 16.000], // ToolResult
    [28.964, 28.964], // ThinkingBudget
    [12.727, 12.726], // ThinkingBlock
    [0.230, 0.357], // SealedThinking
    [39.124, 39.646], // Document
    [537.637, 739.807], // Citations
    [99.835, 114.811], // Summary
    [650.000, 845.000], // SealedResult
    [15.823, 16.006], // Tool
    [113.920, 142.408], // OutputSchema
    [1.000, 1.000], // ListedToken
    [1.000, 1.000], // ImagePatch
    [2300.000, 2300.000], // PdfPage
];
