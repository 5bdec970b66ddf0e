from torch_xla.demo.training import main

if __name__ == "__main__":
    main()
