//! Tokens for each feature, by tokenizer.

pub const WEIGHTS: [[f32; 2]; super::Feature::COUNT] = [
    [0.650, 0.845],       // Word
    [0.090, 0.117],       // Letter
    [0.400, 0.520],       // InnerCapital
    [1.000, 1.300],       // Number
    [0.350, 0.455],       // Digit
    [0.600, 0.780],       // SymbolRun
    [0.350, 0.455],       // Symbol
    [1.000, 1.300],       // LineBreak
    [0.700, 0.910],       // Indent
    [0.060, 0.078],       // Repeat
    [0.420, 0.420],       // Cyrillic
    [0.700, 0.700],       // TwoBytes
    [1.000, 1.000],       // ThreeBytes
    [2.500, 2.500],       // FourBytes
    [4.000, 4.000],       // Request
    [3.000, 3.000],       // Turn
    [2.000, 2.000],       // JsonValue
    [25.000, 25.000],     // ToolUse
    [12.000, 12.000],     // Argument
    [15.000, 15.000],     // ToolResult
    [29.000, 29.000],     // ThinkingBudget
    [10.000, 10.000],     // ThinkingBlock
    [30.000, 30.000],     // Document
    [500.000, 500.000],   // Citations
    [800.000, 800.000],   // SealedResult
    [20.000, 20.000],     // Tool
    [130.000, 130.000],   // OutputSchema
    [1.000, 1.000],       // ListedToken
    [1.000, 1.000],       // ImagePatch
    [2200.000, 2200.000], // PdfPage
];
