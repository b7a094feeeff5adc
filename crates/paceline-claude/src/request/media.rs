//! The size of an inline image or PDF, found with bounded work.

use std::io::Read;

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use flate2::bufread::ZlibDecoder;
use memchr::memmem;

use crate::models::Profile;

const PATCH_PIXELS: f64 = 28.0;
/// How much base64 to decode in search of an image's size. Only a JPEG's can follow long metadata.
const IMAGE_HEAD_LENGTHS: [usize; 4] = [64, 4 << 10, 128 << 10, 2 << 20];

/// Base64 beyond this takes too long to decode and scan.
const MAX_PDF_LENGTH: usize = 16 << 20;
/// What a PDF's object streams may inflate to: in all, and for each byte of the file.
const MAX_INFLATED_BYTES: usize = 4 << 20;
const MAX_INFLATION: usize = 16;
/// Setting up to inflate a stream takes about as long as inflating this many bytes.
const STREAM_SETUP_BYTES: usize = 2048;
/// How far a stream's data may be from the `/ObjStm` in its dictionary.
const DICTIONARY_BYTES: usize = 512;
/// A PDF whose pages cannot be counted is taken to have one for each so many bytes of base64, up to a limit.
const GUESSED_PAGE_LENGTH: usize = 100_000;
const MAX_GUESSED_PAGES: usize = 50;
/// The API refuses more.
const MAX_PAGES: usize = 600;

/// An image that cannot be read costs the most that one can.
pub(super) fn image_patches(base64: &str, profile: &Profile) -> u32 {
    let size =
        IMAGE_HEAD_LENGTHS.iter().find_map(|&length| imagesize::blob_size(&decode(base64, length)?).ok());
    let Some(size) = size else { return profile.image_tokens };
    let edges = [size.width as f64, size.height as f64];
    let scale = (f64::from(profile.image_edge) / edges[0].max(edges[1])).min(1.0);
    let patches: f64 =
        edges.iter().map(|edge| ((edge * scale).round() / PATCH_PIXELS).ceil().max(1.0)).product();
    (patches as u32).min(profile.image_tokens)
}

pub(super) fn pdf_pages(base64: &str) -> u32 {
    let pdf = (base64.len() <= MAX_PDF_LENGTH).then(|| decode(base64, MAX_PDF_LENGTH)).flatten();
    let counted = pdf.and_then(|pdf| Some(page_objects(&pdf) + packed_page_objects(&pdf)?));
    let guessed = (base64.len() / GUESSED_PAGE_LENGTH).clamp(1, MAX_GUESSED_PAGES);
    counted.filter(|&pages| pages > 0).unwrap_or(guessed).min(MAX_PAGES) as u32
}

/// Decodes up to `length` characters.
fn decode(base64: &str, length: usize) -> Option<Vec<u8>> {
    let base64 = base64.trim_end_matches(['=', '\n', '\r']).as_bytes();
    let head = &base64[..base64.len().min(length)];
    STANDARD_NO_PAD.decode(head).ok().or_else(|| {
        // Some encoders break their output into lines.
        let joined: Vec<u8> = head.iter().copied().filter(u8::is_ascii_graphic).collect();
        STANDARD_NO_PAD.decode(&joined[..joined.len() / 4 * 4]).ok()
    })
}

/// Counts `/Type /Page`, but not the `/Type /Pages` of the tree above them.
fn page_objects(bytes: &[u8]) -> usize {
    let is_page = |&at: &usize| {
        !bytes.get(at + "/Page".len()).is_some_and(u8::is_ascii_alphanumeric)
            && bytes[..at].trim_ascii_end().ends_with(b"/Type")
    };
    memmem::find_iter(bytes, "/Page").filter(is_page).count()
}

/// Pages inside the compressed object streams of PDF 1.5 and later. `None` if they are too much to inflate.
fn packed_page_objects(mut pdf: &[u8]) -> Option<usize> {
    let mut allowance = (pdf.len() * MAX_INFLATION).min(MAX_INFLATED_BYTES);
    let mut pages = 0;
    let mut objects = Vec::new();
    while let Some(at) = memmem::find(pdf, b"/ObjStm") {
        allowance = allowance.checked_sub(STREAM_SETUP_BYTES)?;
        pdf = &pdf[at + 1..];
        let Some(keyword) = memmem::find(&pdf[..pdf.len().min(DICTIONARY_BYTES)], b"stream") else {
            continue;
        };
        pdf = pdf[keyword + "stream".len()..].trim_ascii_start();
        objects.clear();
        // An encrypted or damaged stream still yields whatever came before the error.
        _ = ZlibDecoder::new(&mut pdf).take(allowance as u64 + 1).read_to_end(&mut objects);
        allowance = allowance.checked_sub(objects.len())?;
        pages += page_objects(&objects);
    }
    Some(pages)
}
