// IEEE float32 arithmetic, to nearest with ties to even and with denormals, done in integers.
// Vulkan leaves the rounding of its own float instructions open.

// A finite magnitude that is not 0 is `digits * 2^(exponent - 150)`, with bit 23 of `digits` set.
struct Parts { digits: u32, exponent: i32 }

fn exponent_of(x: i32) -> i32 { return max(float_abs(x) >> 23u, 1); }

fn digits_of(x: i32) -> i32 { return float_abs(x) - ((exponent_of(x) - 1) << 23u); }

// The digits of a denormal move up by a conversion, which is exact for 24 bits.
fn parts_of(x: i32) -> Parts {
  let normal = bitcast<i32>(f32(digits_of(x)));
  return Parts(u32(normal & 0x7fffff) | 0x800000u, exponent_of(x) + (normal >> 23u) - 150);
}

// The lowest bit stays set if anything is shifted out, which is all that rounding needs to know.
fn sticky_shift(digits: u32, count: i32) -> u32 {
  let places = u32(clamp(count, 0, 31));
  let kept = digits >> places;
  return kept | u32((kept << places) != digits);
}

fn wide_sticky_shift(digits: u64, count: i32) -> u64 {
  let places = u32(clamp(count, 0, 63));
  let kept = digits >> places;
  return kept | u64((kept << places) != digits);
}

// The magnitude nearest to `digits * 2^(exponent - 157)`, where bit 30 is the highest of `digits`.
fn rounded(digits: u32, exponent: i32) -> i32 {
  let aligned = sticky_shift(digits, 1 - exponent);
  let nearest = (aligned + 63u + ((aligned >> 7u) & 1u)) >> 7u;
  return i32(min((u32(clamp(exponent, 1, 255) - 1) << 23u) + nearest, u32(INFINITY)));
}

// The magnitude nearest to `digits * 2^power`.
fn wide_rounded(digits: u64, power: i32) -> i32 {
  let high = u32(digits >> 32u);
  let zeros = select(countLeadingZeros(high), 32u + countLeadingZeros(u32(digits)), high == 0u);
  let top = u32(wide_sticky_shift(digits << (zeros & 63u), 33));
  return select(rounded(top, power + 190 - i32(zeros)), 0, digits == 0);
}

fn exact_from_int(x: i32) -> i32 {
  let size = u32(abs(x));
  let zeros = countLeadingZeros(size);
  let nearest = rounded(sticky_shift(size << (zeros & 31u), 1), 158 - i32(zeros));
  return select(nearest | (x & SIGN), 0, x == 0);
}

fn exact_from_wide(x: i64) -> i32 {
  return wide_rounded(u64(select(x, -x, x < 0)), 0) | (i32(x >> 32u) & SIGN);
}

fn exact_mul(a: i32, b: i32) -> i32 {
  let x = parts_of(a);
  let y = parts_of(b);
  // The top 31 of the product's 48 bits, from halves of 12.
  let high = vec2(x.digits, y.digits) >> vec2(12u);
  let low = vec2(x.digits, y.digits) & vec2(4095u);
  let middle = high.x * low.y + low.x * high.y + ((low.x * low.y) >> 12u);
  let top = ((high.x * high.y) << 7u) + (middle >> 5u);
  let digits = top | u32(((x.digits * y.digits) << 15u) != 0u);
  let carry = digits >> 30u;
  let nearest = rounded(digits << (1u - carry), x.exponent + y.exponent - 127 + i32(carry));
  let small = min(float_abs(a), float_abs(b));
  let large = max(float_abs(a), float_abs(b));
  let size = select(select(nearest, 0, small == 0), select(large, NAN, small == 0), large >= INFINITY);
  return size | ((a ^ b) & SIGN);
}

fn exact_add(a: i32, b: i32) -> i32 {
  let is_swapped = float_abs(a) < float_abs(b);
  let large = select(a, b, is_swapped);
  let small = select(b, a, is_swapped);
  let is_opposed = (a ^ b) < 0;
  let term = sticky_shift(u32(digits_of(small)) << 6u, exponent_of(large) - exponent_of(small));
  let total = (u32(digits_of(large)) << 6u) + select(term, 0u - term, is_opposed);
  let places = countLeadingZeros(total) - 1u;
  let nearest = rounded(total << places, exponent_of(large) + 1 - i32(places)) | (large & SIGN);
  let finite = select(nearest, a & b & SIGN, total == 0u);
  let infinite = select(large, NAN, is_opposed & (float_abs(small) == INFINITY));
  return select(finite, infinite, float_abs(large) >= INFINITY);
}

fn exact_sub(a: i32, b: i32) -> i32 { return exact_add(a, b ^ SIGN); }

fn exact_fma(a: i32, b: i32, c: i32) -> i32 {
  let x = parts_of(a);
  let y = parts_of(b);
  let z = parts_of(c);
  let is_zero = min(float_abs(a), float_abs(b)) == 0;
  let product_power = x.exponent + y.exponent - 314;
  let term_power = select(z.exponent - 188, -1000, float_abs(c) == 0);
  let power = max(product_power, term_power);
  let product = wide_sticky_shift((u64(x.digits) * u64(y.digits)) << 14u, power - product_power);
  let shifted = wide_sticky_shift(u64(z.digits) << 38u, power - term_power);
  let term = i64(select(shifted, u64(0), float_abs(c) == 0));
  let total = i64(product) + select(term, -term, (a ^ b ^ c) < 0);
  let sign = select((a ^ b ^ i32(total >> 32u)) & SIGN, 0, total == 0);
  let nearest = wide_rounded(u64(select(total, -total, total < 0)), power) | sign;
  // A product that is 0, infinite or NaN has nothing to round.
  let is_plain = is_zero | (max(float_abs(a), float_abs(b)) >= INFINITY);
  let general = select(nearest, c, float_abs(c) >= INFINITY);
  return select(general, exact_add(exact_mul(a, b), c), is_plain);
}

fn exact_div(a: i32, b: i32) -> i32 {
  let x = parts_of(a);
  let y = parts_of(b);
  let dividend = u64(x.digits) << 32u;
  let quotient = dividend / u64(y.digits);
  let digits = quotient | u64(quotient * u64(y.digits) != dividend);
  let is_zero = (float_abs(a) == 0) | (float_abs(b) == INFINITY);
  let is_infinite = (float_abs(a) == INFINITY) | (float_abs(b) == 0);
  let nearest = wide_rounded(digits, x.exponent - y.exponent - 32);
  let size = select(select(nearest, 0, is_zero), INFINITY, is_infinite);
  return select(size | ((a ^ b) & SIGN), NAN, (is_zero & is_infinite) | is_nan(a) | is_nan(b));
}

// One Newton step from the adapter's own root lands on the whole root, or one above it.
fn exact_sqrt(a: i32) -> i32 {
  let x = parts_of(a);
  let digits = x.digits << u32(x.exponent & 1);
  let square = u64(digits) << 30u;
  let guess = u64(u32(sqrt(f32(digits)) * 32768.0));
  let above = (guess + square / guess) >> 1u;
  let root = above - u64(above * above > square);
  let nearest = wide_rounded(root | u64(root * root != square), (x.exponent >> 1u) - 90);
  return select(select(select(nearest, a, a >= INFINITY), NAN, a < 0), a, float_abs(a) == 0);
}

fn shifted_rest(digits: u64, places: i32, divisor: u64) -> u64 {
  let dividend = digits << u32(clamp(places, 0, 40));
  return dividend - dividend / divisor * divisor;
}

// Long division, 40 bits at a time. It has no loop, whose turns lavapipe would count.
fn float_fmod(a: i32, b: i32) -> i32 {
  let divisor = u64(max(digits_of(b), 1));
  let gap = exponent_of(a) - exponent_of(b);
  var rest = shifted_rest(u64(digits_of(a)), gap, divisor);
  rest = shifted_rest(shifted_rest(rest, gap - 40, divisor), gap - 80, divisor);
  rest = shifted_rest(shifted_rest(rest, gap - 120, divisor), gap - 160, divisor);
  rest = shifted_rest(shifted_rest(rest, gap - 200, divisor), gap - 240, divisor);
  let exact = wide_rounded(rest, exponent_of(b) - 150) | (a & SIGN);
  let is_undefined = (float_abs(a) >= INFINITY) | (float_abs(b) == 0) | is_nan(b);
  return select(select(exact, a, float_abs(a) < float_abs(b)), NAN, is_undefined);
}

// Whether `estimate` rounds to the same integer as every value within `error` of it.
fn is_clear_of_ties(estimate: f32, error: f32) -> bool {
  return abs(estimate - round(estimate)) + error < 0.49999;
}
