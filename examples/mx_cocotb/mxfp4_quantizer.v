// Quantizes 32 bfloat16 values to an OCP MXFP4 block: an e8m0 scale, and 32 e2m1 codes rounded to
// nearest even. It takes a block on any clock, and answers two clocks later. Lane 0 is the low bits.
module mxfp4_quantizer (
    input  wire         clk,
    input  wire         reset,
    input  wire         in_valid,
    input  wire [511:0] in_values,
    output reg          out_valid,
    output reg  [  7:0] out_scale,
    output reg  [127:0] out_codes
);
  // The scale depends only on the largest exponent field, so no mantissas are compared.
  function automatic [7:0] largest_exponent(input [511:0] block);
    integer i;
    begin
      largest_exponent = 0;
      for (i = 0; i < 32; i = i + 1)
        if (block[16*i+7+:8] > largest_exponent) largest_exponent = block[16*i+7+:8];
    end
  endfunction

  function automatic [3:0] element(input [15:0] x, input [7:0] scale);
    reg is_normal;
    reg [7:0] shift;
    reg [11:0] q;  // the magnitude over the scale, in 512ths. Bits are lost only below 1/4.
    begin
      is_normal = x[14:7] != 0;
      shift = scale + 8'd2 - (is_normal ? x[14:7] : 8'd1);
      q = {is_normal, x[6:0], 4'b0} >> shift;
      element[3] = x[15];
      // These are the midpoints of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Each goes to its even code.
      element[2:0] = q > 2560 ? 7 : q >= 1792 ? 6 : q > 1280 ? 5 : q >= 896 ? 4
                   : q > 640 ? 3 : q >= 384 ? 2 : q > 128 ? 1 : 0;
    end
  endfunction

  reg valid;
  reg [7:0] exponent;
  reg [511:0] values;
  integer lane;

  // e2m1's largest value has the exponent 2. A block with NaN or infinity gets the scale NaN.
  wire is_nan = exponent == 8'hff;
  wire [7:0] scale = is_nan ? 8'hff : exponent > 2 ? exponent - 8'd2 : 8'd0;

  always @(posedge clk) begin
    valid <= in_valid && !reset;
    exponent <= largest_exponent(in_values);
    values <= in_values;

    out_valid <= valid && !reset;
    out_scale <= scale;
    for (lane = 0; lane < 32; lane = lane + 1)
      out_codes[4*lane+:4] <= is_nan ? 4'd0 : element(values[16*lane+:16], scale);
  end
endmodule
