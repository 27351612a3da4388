// Rounds a float32 to OCP e4m3, to nearest even. It saturates, and NaN stays NaN.
module round_e4m3 (
    input  wire [31:0] x,
    output wire [ 7:0] y
);
  wire [7:0] exponent = x[30:23];
  wire is_nan = exponent == 8'hff && x[22:0] != 0;

  // The smallest normal, 2^-6, has the float32 exponent 121. Below it the significand shifts right,
  // and after 5 places nothing is left to round up.
  wire is_normal = exponent >= 121;
  wire [2:0] shift = is_normal ? 0 : exponent > 116 ? 121 - exponent : 5;
  wire [28:0] aligned = {1'b1, x[22:0], 5'b0} >> shift;

  wire [3:0] kept = aligned[28:25];
  wire round_up = aligned[24] && (aligned[23:0] != 0 || kept[0]);

  // A normal's leading bit adds the last 1 to the exponent field, and so does a carry.
  wire [7:0] field = is_normal ? exponent - 121 : 0;
  wire [11:0] magnitude = {field, 3'b0} + kept + round_up;

  assign y = {x[31], is_nan ? 7'h7f : magnitude > 12'h7e ? 7'h7e : magnitude[6:0]};
endmodule
