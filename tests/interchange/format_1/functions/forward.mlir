module @lazuli {
func.func @main(%0: tensor<2xbf16>, %1: tensor<2xf32>, %2: tensor<2xf32>) -> (tensor<2xf32>) {
  %3 = "stablehlo.convert"(%0) : (tensor<2xbf16>) -> (tensor<2xf32>)
  %4 = "stablehlo.multiply"(%2, %3) : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>)
  %6 = "stablehlo.add"(%4, %1) : (tensor<2xf32>, tensor<2xf32>) -> (tensor<2xf32>)
  "func.return"(%6) : (tensor<2xf32>) -> ()
}
}
