// The primitives that round nothing. A float travels as its bits, in an i32: a driver may assume
// that floats are finite and may flush denormals, but it can do neither to an integer.

const SIGN = i32(-2147483648);
const MAGNITUDE = 0x7fffffff;
const INFINITY = 0x7f800000;
const NAN = 0x7fc00000;

fn as_float(x: i32) -> f32 { return bitcast<f32>(x); }

fn is_nan(x: i32) -> bool { return (x & MAGNITUDE) > INFINITY; }

// An integer that sorts as the float does. Both zeros give 0.
fn rank(x: i32) -> i32 { return select(x, SIGN - x, x < 0); }

fn float_lt(a: i32, b: i32) -> bool { return (rank(a) < rank(b)) & !is_nan(a) & !is_nan(b); }

fn float_le(a: i32, b: i32) -> bool { return (rank(a) <= rank(b)) & !is_nan(a) & !is_nan(b); }

fn float_eq(a: i32, b: i32) -> bool { return (rank(a) == rank(b)) & !is_nan(a); }

fn float_min(a: i32, b: i32) -> i32 { return select(b, a, float_lt(a, b)); }

fn float_max(a: i32, b: i32) -> i32 { return select(b, a, float_lt(b, a)); }

fn float_neg(x: i32) -> i32 { return x ^ SIGN; }

fn float_abs(x: i32) -> i32 { return x & MAGNITUDE; }

// From 2^23 up a float is whole, or no number.
fn float_round(x: i32) -> i32 {
  let whole = bitcast<i32>(round(as_float(x))) | (x & SIGN);
  return select(whole, x, float_abs(x) >= 0x4b000000);
}

fn float_floor(x: i32) -> i32 {
  let is_small = (x < 0) & (float_abs(x) != 0) & (float_abs(x) < 0x3f800000);
  let whole = select(bitcast<i32>(floor(as_float(x))), 0x3f800000, is_small) | (x & SIGN);
  return select(whole, x, float_abs(x) >= 0x4b000000);
}

fn float_nearest(x: i32) -> i32 {
  let whole = select(i32(round(as_float(x))), SIGN, float_abs(x) >= 0x4f000000);
  return select(whole, 0x40000000, (x >= 0x4e800000) | is_nan(x));
}

// WGSL's own conversion saturates at 2147483520.
fn float_to_int(x: i32) -> i32 {
  let whole = select(i32(as_float(x)), MAGNITUDE ^ (x >> 31u), float_abs(x) >= 0x4f000000);
  return select(whole, 0, is_nan(x));
}

fn float_to_wide(x: i32) -> i64 {
  let shift = (float_abs(x) >> 23u) - 150;
  let digits = i64((x & 0x7fffff) | 0x800000);
  let size = (digits << u32(clamp(shift, 0, 39))) >> u32(clamp(-shift, 0, 24));
  let whole = select(select(size, -size, x < 0), wide(-1, MAGNITUDE) ^ i64(x >> 31u), shift > 39);
  return select(whole, i64(0), is_nan(x));
}

// wgpu would extend the sign of `i64(u32(low))`.
fn wide(low: i32, high: i32) -> i64 { return (i64(high) << 32u) | i64(u64(u32(low))); }

// WGSL defines x / 0 and the lowest x / -1 as x. Its remainder is avoided, which drivers get wrong
// for negative numbers.
fn int_floordiv(a: i32, b: i32) -> i32 {
  let quotient = a / b;
  return select(quotient - i32((quotient * b != a) & ((a ^ b) < 0)), 0, b == 0);
}

fn wide_floordiv(a: i64, b: i64) -> i64 {
  let quotient = a / b;
  return select(quotient - i64((quotient * b != a) & ((a ^ b) < 0)), i64(0), b == 0);
}

// The word that starts `shift` bits into `low`.
fn funnel(low: i32, high: i32, shift: u32) -> i32 {
  return i32(u32(low) >> shift) | ((high << 1u) << (31u - shift));
}

fn pick(words: vec4<i32>, place: i32) -> i32 {
  let pair = select(words.xy, words.zw, place >= 2);
  return select(pair.x, pair.y, (place & 1) == 1);
}

// The packed dot products of one word of activations with the words of four columns.
fn dots(activations: i32, weights: vec4<i32>) -> vec4<i32> {
  let a = u32(activations);
  let w = vec4<u32>(weights);
  return vec4(dot4I8Packed(a, w.x), dot4I8Packed(a, w.y), dot4I8Packed(a, w.z), dot4I8Packed(a, w.w));
}

fn byte_as_float(words: vec4<i32>, byte: u32) -> vec4<f32> {
  return vec4<f32>((words << vec4(24u - 8u * byte)) >> vec4(24u));
}
