// The kernels for CPUs, on whole rows of float32. reference.py defines each result, bit for bit, and formats.py the bytes
// and the constants in capitals. The loops are plain, for the compiler to vectorise.

#include <math.h>
#include <stdint.h>
#include <string.h>

#define MAGNITUDE 0x7FFFFFFF

static inline int32_t bits_of(float value) { int32_t bits; memcpy(&bits, &value, 4); return bits; }
static inline float float_of(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline float read_bf16(const uint8_t *at) { uint16_t bits; memcpy(&bits, at, 2); return float_of((uint32_t)bits << 16); }
static inline void write_bf16(uint8_t *at, uint16_t bits) { memcpy(at, &bits, 2); }

void cast(const float *restrict values, uint8_t *restrict payload, int64_t rows, float scale) {
    for (int64_t i = 0; i < rows * ROW; i++) {
        uint32_t bits = bits_of(values[i] * scale);
        uint32_t nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        write_bf16(payload + 2 * i, (bits & MAGNITUDE) > 0x7F800000 ? NAN_BITS : nearest);
    }
}

// Returns the block's step, as a bf16.
static inline uint16_t quantise_block(
    const float *restrict values, float *restrict owed, int8_t *restrict codes, int block, float scale, int levels
) {
    int32_t top = 0;
    for (int i = 0; i < block; i++) {
        owed[i] += values[i] * scale;
        int32_t size = bits_of(owed[i]) & MAGNITUDE;
        top = size > top ? size : top;
    }
    if (top >= TOO_LARGE << 16) {
        memset(owed, 0, block * sizeof *owed);
        memset(codes, 0, block);
        return NAN_BITS;
    }
    uint32_t bits = (bits_of(float_of(top) * (float)(1.0 / levels)) + 0xFFFF) >> 16;
    bits = bits < SMALLEST_STEP ? SMALLEST_STEP : bits;
    float step = float_of(bits << 16), inverse = 1 / step;
    for (int i = 0; i < block; i++) {
        float code = rintf(owed[i] * inverse);
        owed[i] -= code * step;
        codes[i] = (int32_t)code;
    }
    return bits;
}

void quantise(const float *values, float *owed, uint8_t *record, int64_t rows, float scale, int64_t bits) {
    for (; rows--; values += ROW, owed += ROW) {
        if (bits == 8) {
            uint8_t *step = record + ROW;
            for (int at = 0; at < ROW; at += BLOCK_8, step += 2)
                write_bf16(step, quantise_block(values + at, owed + at, (int8_t *)record + at, BLOCK_8, scale, 127));
            record = step;
        } else {
            int8_t codes[ROW];
            uint8_t *step = record + ROW / 2;
            for (int at = 0; at < ROW; at += BLOCK_4, step += 2)
                write_bf16(step, quantise_block(values + at, owed + at, codes + at, BLOCK_4, scale, 7));
            for (int i = 0; i < ROW / 2; i++) record[i] = (codes[i] & 15) + 16 * codes[ROW / 2 + i];
            record = step;
        }
    }
}

static inline void decode(const uint8_t *restrict record, float *restrict row, int bits) {
    if (bits == 16) {
        for (int i = 0; i < ROW; i++) row[i] = read_bf16(record + 2 * i);
    } else if (bits == 8) {
        for (int at = 0; at < ROW; at += BLOCK_8) {
            float step = read_bf16(record + ROW + at / BLOCK_8 * 2);
            for (int i = 0; i < BLOCK_8; i++) row[at + i] = (int8_t)record[at + i] * step;
        }
    } else {
        for (int at = 0; at < ROW; at += BLOCK_4) {
            float step = read_bf16(record + ROW / 2 + at / BLOCK_4 * 2);
            const uint8_t *pairs = record + at % (ROW / 2);
            int shift = at < ROW / 2 ? 0 : 4;
            for (int i = 0; i < BLOCK_4; i++) row[at + i] = (((pairs[i] >> shift & 15) ^ 8) - 8) * step;
        }
    }
}

void add_up(
    const uint8_t *record, int64_t parts, int64_t part_bytes, int64_t record_bytes, float *out, int64_t rows, int64_t bits
) {
    float term[ROW];
    for (; rows--; record += record_bytes, out += ROW) {
        decode(record, out, bits);
        for (int64_t part = 1; part < parts; part++) {
            decode(record + part * part_bytes, term, bits);
            for (int i = 0; i < ROW; i++) out[i] += term[i];
        }
    }
}

static inline int count_from(const int16_t *sizes, int length, int16_t least) {
    int16_t count = 0;
    for (int i = 0; i < length; i++) count += sizes[i] >= least;
    return count;
}

// The indices of the `keep` largest sizes above 0, in order. Of equal ones it takes the first.
static inline int choose(const int16_t *sizes, int keep, int16_t *chosen) {
    int least = 0, count = 0;
    for (int bit = 1 << 14; bit; bit >>= 1) least |= count_from(sizes, CHUNK, least | bit) >= keep ? bit : 0;
    least = least ? least : 1;
    int ties = keep - (least < INT16_MAX ? count_from(sizes, CHUNK, least + 1) : 0);
    for (int at = 0; at < CHUNK; at += 16)
        if (count_from(sizes + at, 16, least))
            for (int i = at; i < at + 16; i++)
                if (sizes[i] > least || (sizes[i] == least && ties-- > 0)) chosen[count++] = i;
    return count;
}

void select_largest(
    const float *restrict values, float *restrict owed, uint8_t *restrict record, int64_t record_bytes, int64_t rows,
    float scale, float decay, int64_t keep
) {
    int16_t sizes[CHUNK], chosen[CHUNK];
    for (; rows--; values += CHUNK, owed += CHUNK, record += record_bytes) {
        int16_t top = 0;
        for (int i = 0; i < CHUNK; i++) {
            owed[i] = owed[i] * decay + values[i] * scale;
            sizes[i] = (bits_of(owed[i]) & MAGNITUDE) >> 16;
            top = sizes[i] > top ? sizes[i] : top;
        }
        int count = choose(sizes, keep, chosen);
        memset(record, 0, record_bytes);
        for (int i = 0; i < count; i++) record[i] = (chosen[i] & 127) | (owed[chosen[i]] < 0) * 128;
        for (int segment = 0, before = 0; segment < SEGMENTS; segment++) {
            while (before < count && chosen[before] >> 7 == segment) before++;
            record[keep + (before + segment) / 8] |= 1 << (before + segment) % 8;
        }
        if (top >= TOO_LARGE) {
            memset(owed, 0, CHUNK * sizeof *owed);
            write_bf16(record + record_bytes - 2, NAN_BITS);
            continue;
        }
        int exponent = (top >> 7 < 19 ? 19 : top >> 7) - 18;
        int64_t units = 0;
        for (int i = 0; i < count; i++) units += (int32_t)(fabsf(owed[chosen[i]]) * float_of((254 - exponent) << 23));
        uint32_t size = bits_of((float)units / (count ? count : 1) * float_of(exponent << 23)) >> 16;
        for (int i = 0; i < count; i++) owed[chosen[i]] -= copysignf(float_of(size << 16), owed[chosen[i]]);
        write_bf16(record + record_bytes - 2, size);
    }
}

// Whatever the bytes are, it reads only its records and writes only its rows.
void apply(
    const uint8_t *records, int64_t parts, int64_t part_bytes, int64_t record_bytes, float *out, int64_t rows, int64_t keep
) {
    for (; rows--; records += record_bytes, out += CHUNK)
        for (int64_t part = 0; part < parts; part++) {
            const uint8_t *record = records + part * part_bytes;
            float size = read_bf16(record + record_bytes - 2);
            for (int segment = 0, entry = 0; segment < SEGMENTS && entry < keep;) {
                if (record[keep + (entry + segment) / 8] >> (entry + segment) % 8 & 1) {
                    segment++;
                } else {
                    out[segment * 128 + (record[entry] & 127)] += record[entry] > 127 ? -size : size;
                    entry++;
                }
            }
        }
}
