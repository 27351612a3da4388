// Reads vectors.hex from `qfast vectors e4m3 --count 4096`, and writes answers.hex for `qfast verify`.
module testbench;
  parameter COUNT = 4096;

  reg  [31:0] words[0:2*COUNT-1];  // each row is an input and its expected code
  reg  [31:0] x;
  wire [ 7:0] y;
  integer row, answers;

  round_e4m3 device (.x(x), .y(y));

  initial begin
    $readmemh("vectors.hex", words);
    answers = $fopen("answers.hex", "w");
    $fdisplay(answers, "x answer");
    for (row = 0; row < COUNT; row = row + 1) begin
      x = words[2*row];
      #1 $fdisplay(answers, "%h %h", x, y);
    end
    $fclose(answers);
  end
endmodule
